//! A read that is too long to hold in memory. Its one reply is sent as the pieces come, and no other meanwhile.

use std::cell::RefCell;
use std::pin::pin;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use tokio::sync::Semaphore;
use weft_socket::{Closed, Leased, PIECE_BYTES, SendQueue};
use weft_volume::REQUEST_BYTES_MAX;

use crate::handshake::Terms;
use crate::limits::HELD_PIECES_MAX;
use crate::reply::{Answer, Reply};
use crate::wire::Request;

pub async fn send(terms: &Terms, output: &RefCell<SendQueue>, request: &Request) -> Result<(), Closed> {
    let Terms { attachment, is_structured, .. } = terms;
    let end =
        |outcome| Reply { output: &mut output.borrow_mut(), request, is_structured: *is_structured }.send(outcome);
    let pieces = match attachment.pieces(request.offset, request.length.into(), REQUEST_BYTES_MAX.into()) {
        Ok(pieces) => pieces,
        Err(error) => return end(Err(error.into())),
    };
    let window = &Arc::new(Semaphore::new(HELD_PIECES_MAX));
    let admitted = stream::iter(pieces).then(|piece| async move { (piece, window.clone().acquire_owned().await) });
    let reads = admitted.map(|((done, bytes), place)| async move {
        (done as usize, attachment.read(request.offset + done, bytes).await, place)
    });
    let mut reads = pin!(reads.buffered(HELD_PIECES_MAX));
    while let Some((done, data, place)) = reads.next().await {
        let mut data = match data {
            Ok(data) => data,
            Err(error) if done == 0 => return end(Err(error.into())),
            // A simple reply cannot take back its success.
            Err(error) if !is_structured => return Err(Closed::because(error)),
            Err(error) => {
                pad(&mut output.borrow_mut(), request.length as usize - done);
                return end(Err(error.into()));
            }
        };
        if let Some(last) = data.last_mut() {
            Leased::attach(last, place);
        }
        let output = &mut *output.borrow_mut();
        if done == 0 {
            Reply { output: &mut *output, request, is_structured: *is_structured }.begin_data(0);
        }
        output.share(&data);
    }
    if *is_structured { end(Ok(Answer::Done)) } else { Ok(()) }
}

fn pad(output: &mut SendQueue, bytes: usize) {
    let zeros = Bytes::from(vec![0; PIECE_BYTES]);
    (0..bytes).step_by(PIECE_BYTES).for_each(|done| output.share(&[zeros.slice(..PIECE_BYTES.min(bytes - done))]));
}

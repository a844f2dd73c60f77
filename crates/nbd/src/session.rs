//! The transmission phase: each request becomes a call of the attachment.
//!
//! Every change is durable before its reply, so FLUSH and FUA have nothing to do. A write of several pieces is written
//! as they arrive, and the piece that ends last gives the reply.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use tokio::sync::Mutex;
use weft_socket::{Closed, PIECE_BYTES, Piece, Protocol, SendQueue, Share, Step};
use weft_volume::{Error, REQUEST_BYTES_MAX, merge};

use crate::farewell::Farewell;
use crate::handshake::Terms;
use crate::limits::{EXTENTS_MAX, HELD_BYTES_MAX};
use crate::long_read;
use crate::reply::{Answer, Fault, Reply};
use crate::wire::command::{BLOCK_STATUS, CACHE, DISC, FLUSH, READ, TRIM, WRITE, WRITE_ZEROES};
use crate::wire::command_flag::{DF, FAST_ZERO, FUA, NO_HOLE, REQ_ONE};
use crate::wire::{Extent, Request};

pub struct Session<'a> {
    terms: &'a Terms,
    farewell: &'a Farewell,
    output: RefCell<SendQueue>,
    /// The write whose pieces are arriving.
    arriving: RefCell<Option<Rc<LongWrite>>>,
    /// The client was seen to be connected in this turn.
    is_seen: Cell<bool>,
    /// Held by a long read while it replies,
    floor: Mutex<()>,
    /// and how many have it or wait for it.
    long_reads: Cell<usize>,
}

struct LongWrite {
    unfinished_bytes: Cell<usize>,
    /// No more pieces are written after a fault.
    outcome: RefCell<Result<(), Fault>>,
}

pub struct Job {
    piece: Piece<Request>,
    whole: Option<Rc<LongWrite>>,
    refusal: Option<Fault>,
}

impl<'a> Session<'a> {
    pub fn new(terms: &'a Terms, farewell: &'a Farewell) -> Self {
        let (output, arriving, is_seen, floor, long_reads) = Default::default();
        Self { terms, farewell, output, arriving, is_seen, floor, long_reads }
    }

    /// Whatever can be refused without the volume's owner. The most that the reply needs otherwise.
    fn check(&self, request: &Request) -> Result<usize, Fault> {
        let (flags, reply_bytes) = match request.command {
            READ => (if self.terms.is_structured { DF } else { 0 }, HELD_BYTES_MAX.min(request.length as usize)),
            WRITE | FLUSH | TRIM => (0, 0),
            WRITE_ZEROES => (NO_HOLE | FAST_ZERO, 0),
            CACHE => (0, PIECE_BYTES.min(request.length as usize)),
            BLOCK_STATUS if !self.terms.has_allocation_context => Err(Fault::Invalid("no context is selected"))?,
            BLOCK_STATUS if request.length == 0 => Err(Fault::Invalid("an empty range has no status"))?,
            BLOCK_STATUS => (REQ_ONE, EXTENTS_MAX * Extent::BYTES),
            _ => Err(Fault::Invalid("the command is unknown"))?,
        };
        if request.flags & !(flags | FUA) != 0 {
            Err(Fault::Invalid("the command has a flag that is not valid for it"))
        } else if request.length > REQUEST_BYTES_MAX && matches!(request.command, READ | WRITE) {
            Err(Error::TooLarge.into())
        } else if request.length as usize > PIECE_BYTES {
            self.terms
                .attachment
                .pieces(request.offset, request.length.into(), u64::MAX)
                .map(|_| reply_bytes)
                .map_err(Fault::from)
        } else {
            Ok(reply_bytes)
        }
    }

    fn whole_of(&self, piece: &Piece<Request>) -> Rc<LongWrite> {
        let mut arriving = self.arriving.borrow_mut();
        arriving.take_if(|_| piece.at == 0);
        let begin = || {
            let unfinished_bytes = Cell::new(piece.head.length as usize);
            Rc::new(LongWrite { unfinished_bytes, outcome: self.check(&piece.head).map(drop).into() })
        };
        arriving.get_or_insert_with(begin).clone()
    }

    async fn perform(&self, Piece { head, at, payload }: &Piece<Request>) -> Result<Answer, Error> {
        let (attachment, Request { offset, length, .. }) = (&self.terms.attachment, *head);
        match head.command {
            _ if length == 0 => {}
            READ => return attachment.read(offset, length).await.map(Answer::Data),
            WRITE => attachment.write(offset + *at as u64, payload.clone()).await?,
            // No write goes to the place of an earlier one, so stored zeros would promise no more than a hole does.
            TRIM | WRITE_ZEROES => attachment.zero(offset, length.into()).await?,
            CACHE => {
                let piece =
                    |done: u64, bytes: u32| async move { attachment.read(offset + done, bytes).await.map(drop) };
                Box::pin(attachment.in_pieces(offset, length.min(REQUEST_BYTES_MAX), 1, piece)).await?;
            }
            BLOCK_STATUS => {
                let mut runs = attachment.map(offset, length.into()).await?;
                runs.truncate(if head.flags & REQ_ONE == 0 { EXTENTS_MAX } else { 1 });
                return Ok(Answer::Map(runs));
            }
            _ => {}
        }
        Ok(Answer::Done)
    }

    /// It takes a system call, so once a turn is enough.
    fn seems_connected(&self) -> bool {
        self.is_seen.set(self.is_seen.get() || self.farewell.is_connected());
        self.is_seen.get()
    }

    async fn read_long(&self, request: &Request) -> Result<(), Closed> {
        self.long_reads.update(|count| count + 1);
        let _floor = self.floor.lock().await;
        long_read::send(self.terms, &self.output, request).await?;
        self.long_reads.update(|count| count - 1);
        Ok(())
    }
}

impl Protocol for Session<'_> {
    type Record = Piece<Request>;
    type Request = Job;

    const DROPS_ABANDONED: bool = true;

    fn output(&self) -> &RefCell<SendQueue> {
        &self.output
    }

    fn begin_turn(&self) -> Result<(), Closed> {
        self.is_seen.set(false);
        Ok(())
    }

    fn share(&self) -> Option<&Share> {
        Some(self.terms.attachment.listing().share())
    }

    fn work_bytes(&self, job: &Job) -> usize {
        if job.piece.head.command == CACHE { job.piece.head.length as usize } else { 0 }
    }

    fn note_unread(&self, time: Duration) {
        self.terms.attachment.note_unread(time);
    }

    fn accept(&self, piece: Piece<Request>) -> Result<Step<Job>, Closed> {
        if piece.head.command == DISC {
            self.farewell.hear();
            return Ok(Step::Last);
        } else if piece.head.command == WRITE && piece.head.length as usize > PIECE_BYTES {
            let request = Job { whole: Some(self.whole_of(&piece)), piece, refusal: None };
            return Ok(Step::Run { request, reply_bytes: 0 });
        }
        let checked = self.check(&piece.head);
        let reply_bytes = *checked.as_ref().unwrap_or(&0);
        Ok(Step::Run { request: Job { piece, whole: None, refusal: checked.err() }, reply_bytes })
    }

    async fn answer(&self, Job { piece, whole, refusal }: &mut Job) -> Result<(), Closed> {
        let request = &piece.head;
        if matches!(request.command, WRITE | TRIM | WRITE_ZEROES) && !self.seems_connected() {
            self.farewell.wait().await?;
        }
        let earlier = refusal.take().or_else(|| whole.as_ref()?.outcome.borrow().clone().err());
        let mut outcome = match earlier {
            Some(fault) => Err(fault),
            None if request.command == READ && request.length as usize > HELD_BYTES_MAX => {
                return Box::pin(self.read_long(request)).await;
            }
            None => self.perform(piece).await.map_err(Fault::from),
        };
        if let Some(whole) = whole {
            let mut merged = whole.outcome.borrow_mut();
            *merged = merge([merged.clone(), outcome.map(drop)]);
            whole.unfinished_bytes.update(|bytes| bytes - piece.payload.len());
            if whole.unfinished_bytes.get() > 0 {
                return Ok(());
            }
            outcome = merged.clone().map(|()| Answer::Done);
        }
        let _floor = if self.long_reads.get() > 0 { Some(Box::pin(self.floor.lock()).await) } else { None };
        Reply { output: &mut self.output.borrow_mut(), request, is_structured: self.terms.is_structured }.send(outcome)
    }
}

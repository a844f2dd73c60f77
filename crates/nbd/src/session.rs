//! The transmission phase: each request becomes a call of the attachment.
//!
//! Every change is durable before its reply, so FLUSH and FUA have nothing to do. A write of several pieces is written
//! as they arrive, and the piece that ends last gives the reply.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use weft_socket::{Closed, PIECE_BYTES, Piece, Protocol, SendQueue, Step};
use weft_volume::{Error, REQUEST_BYTES_MAX};

use crate::farewell::Farewell;
use crate::handshake::Terms;
use crate::limits::EXTENTS_MAX;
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
}

struct LongWrite {
    unfinished_bytes: Cell<usize>,
    /// The first one. No more pieces are written after it.
    fault: RefCell<Option<Fault>>,
}

pub struct Job {
    piece: Piece<Request>,
    whole: Option<Rc<LongWrite>>,
}

impl<'a> Session<'a> {
    pub fn new(terms: &'a Terms, farewell: &'a Farewell) -> Self {
        Self { terms, farewell, output: RefCell::default(), arriving: RefCell::default(), is_seen: Cell::new(false) }
    }

    /// Whatever can be refused without the volume's owner. The most that the reply needs otherwise.
    fn check(&self, request: &Request) -> Result<usize, Fault> {
        let (flags, reply_bytes) = match request.command {
            READ => (if self.terms.is_structured { DF } else { 0 }, request.length as usize),
            WRITE | FLUSH | TRIM => (0, 0),
            WRITE_ZEROES => (NO_HOLE | FAST_ZERO, 0),
            CACHE => (0, PIECE_BYTES.min(request.length as usize)),
            BLOCK_STATUS if !self.terms.has_allocation_context => Err(Fault::Invalid("no context is selected"))?,
            BLOCK_STATUS if request.length == 0 => Err(Fault::Invalid("an empty range has no status"))?,
            BLOCK_STATUS => (REQ_ONE, EXTENTS_MAX * Extent::BYTES),
            _ => Err(Fault::Invalid("the command is unknown"))?,
        };
        let size_bytes = || self.terms.attachment.listing().description().size_bytes;
        if request.flags & !(flags | FUA) != 0 {
            Err(Fault::Invalid("the command has a flag that is not valid for it"))
        } else if request.length > REQUEST_BYTES_MAX && matches!(request.command, READ | WRITE) {
            Err(Error::TooLarge.into())
        } else if request.length as usize > PIECE_BYTES
            && request.offset.saturating_add(request.length.into()) > size_bytes()
        {
            Err(Error::OutOfRange.into())
        } else {
            Ok(reply_bytes)
        }
    }

    fn whole_of(&self, piece: &Piece<Request>) -> Rc<LongWrite> {
        let mut arriving = self.arriving.borrow_mut();
        arriving.take_if(|_| piece.at == 0);
        let begin = || {
            let unfinished_bytes = Cell::new(piece.head.length as usize);
            Rc::new(LongWrite { unfinished_bytes, fault: self.check(&piece.head).err().into() })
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
                for done in (0..length.min(REQUEST_BYTES_MAX)).step_by(PIECE_BYTES) {
                    attachment.read(offset + u64::from(done), (length - done).min(PIECE_BYTES as u32)).await?;
                }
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

    fn reply(&self, request: &Request, outcome: Result<Answer, Fault>) -> Result<(), Closed> {
        Reply { output: &mut self.output.borrow_mut(), request, is_structured: self.terms.is_structured }.send(outcome)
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

    fn accept(&self, piece: Piece<Request>) -> Result<Step<Job>, Closed> {
        if piece.head.command == DISC {
            self.farewell.hear();
            return Ok(Step::Last);
        } else if piece.head.command == WRITE && piece.head.length as usize > PIECE_BYTES {
            return Ok(Step::Run { request: Job { whole: Some(self.whole_of(&piece)), piece }, reply_bytes: 0 });
        }
        match self.check(&piece.head) {
            Ok(reply_bytes) => Ok(Step::Run { request: Job { piece, whole: None }, reply_bytes }),
            Err(fault) => self.reply(&piece.head, Err(fault)).map(|()| Step::Done),
        }
    }

    async fn answer(&self, Job { piece, whole }: &mut Job) -> Result<(), Closed> {
        if matches!(piece.head.command, WRITE | TRIM | WRITE_ZEROES) && !self.seems_connected() {
            self.farewell.wait().await?;
        }
        let earlier = whole.as_ref().and_then(|whole| whole.fault.borrow().clone());
        let mut outcome = match earlier {
            Some(fault) => Err(fault),
            None => self.perform(piece).await.map_err(Fault::from),
        };
        if let Some(whole) = whole {
            let mut fault = whole.fault.borrow_mut();
            *fault = fault.take().or(outcome.err());
            whole.unfinished_bytes.update(|bytes| bytes - piece.payload.len());
            if whole.unfinished_bytes.get() > 0 {
                return Ok(());
            }
            outcome = fault.take().map_or(Ok(Answer::Done), Err);
        }
        self.reply(&piece.head, outcome)
    }
}

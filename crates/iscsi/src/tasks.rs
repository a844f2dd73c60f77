//! A session's commands from their arrival to their status: their order, the data that they wait for, and aborts.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Poll, Waker};

use bytes::BufMut;
use foldhash::HashMap;
use weft_disk::Buffer;

use crate::Sense;
use crate::session::Fault;
use crate::wire::{Command, DataOut, NO_TAG};

#[derive(Default)]
pub struct Tasks {
    by_tag: RefCell<HashMap<u32, Task>>,
    arrivals: Cell<u64>,
    /// Tasks that have an open burst.
    expecting: Cell<usize>,
    /// Tasks that later ones must wait for.
    barriers: Cell<usize>,
    /// Tasks with a lower number must fail.
    doomed_below: Cell<u64>,
    /// What bursts have taken in since it was last asked.
    supplied_bytes: Cell<usize>,
}

/// The number tells a task from a later one with its tag.
#[derive(Clone, Copy)]
pub struct TaskId {
    pub tag: u32,
    pub number: u64,
}

struct Task {
    number: u64,
    attribute: u8,
    waker: Option<Waker>,
    burst: Option<Box<Burst>>,
}

/// One sequence of Data-Out PDUs.
pub struct Burst {
    transfer_tag: u32,
    next_data_sn: u32,
    /// All that the command has received.
    buffer: Buffer,
    /// A solicited burst must reach it, and an unsolicited one may.
    end: usize,
    is_open: bool,
    /// A wrong DataSN means that a PDU was lost (RFC 7143, section 7.9). The rest is dropped, and the command fails.
    has_gap: bool,
}

impl Burst {
    pub fn new(transfer_tag: u32, buffer: Buffer, end: usize) -> Box<Self> {
        assert!(end <= buffer.capacity());
        Box::new(Self { transfer_tag, next_data_sn: 0, buffer, end, is_open: true, has_gap: false })
    }

    fn append(&mut self, header: &DataOut, data: &[u8]) -> Result<(), Fault> {
        let end = self.buffer.len() + data.len();
        if header.offset as usize != self.buffer.len() {
            return Err(Fault::protocol("data has come out of order"));
        } else if end > self.end || (header.is_final && end < self.end && self.transfer_tag != NO_TAG) {
            return Err(Fault::protocol("a burst of data has the wrong length"));
        }
        self.buffer.put_slice(data);
        self.next_data_sn = self.next_data_sn.wrapping_add(1);
        Ok(())
    }
}

impl Task {
    fn is_barrier(&self) -> bool {
        matches!(self.attribute, Command::ORDERED | Command::HEAD_OF_QUEUE)
    }

    fn wake(&mut self) {
        self.waker.take().into_iter().for_each(Waker::wake);
    }
}

impl Tasks {
    pub fn count(&self) -> usize {
        self.by_tag.borrow().len()
    }

    pub fn is_expecting(&self) -> bool {
        self.expecting.get() > 0
    }

    pub fn take_supplied_bytes(&self) -> usize {
        self.supplied_bytes.take()
    }

    pub fn has_barrier(&self) -> bool {
        self.barriers.get() > 0
    }

    pub fn enter(&self, command: &Command) -> Result<TaskId, Fault> {
        let (tag, number, mut by_tag) = (command.task_tag, self.arrivals.get(), self.by_tag.borrow_mut());
        if tag == NO_TAG || by_tag.contains_key(&tag) {
            return Err(Fault::protocol("a task tag is in use or reserved"));
        }
        let task = Task { number, attribute: command.attribute, waker: None, burst: None };
        self.arrivals.set(number + 1);
        self.barriers.update(|count| count + usize::from(task.is_barrier()));
        by_tag.insert(tag, task);
        Ok(TaskId { tag, number })
    }

    /// Says whether there was such a task. If it has not finished, it makes no further step.
    pub fn remove(&self, tag: u32) -> bool {
        let mut by_tag = self.by_tag.borrow_mut();
        let Some(mut task) = by_tag.remove(&tag) else { return false };
        task.wake();
        if self.has_barrier() {
            by_tag.values_mut().for_each(Task::wake);
        }
        self.barriers.update(|count| count - usize::from(task.is_barrier()));
        self.expecting.update(|count| count - usize::from(task.burst.is_some_and(|burst| burst.is_open)));
        true
    }

    /// Says whether there were any.
    pub fn abort_all(&self) -> bool {
        let mut tasks = self.by_tag.take();
        tasks.values_mut().for_each(Task::wake);
        self.barriers.set(0);
        self.expecting.set(0);
        !tasks.is_empty()
    }

    /// Unlike an abort, it leaves each task to receive what it has asked for, and to give a status.
    pub fn doom_all(&self) {
        self.doomed_below.set(self.arrivals.get());
        self.by_tag.borrow_mut().values_mut().for_each(Task::wake);
    }

    /// `None` if the task is doomed, and `work` then makes no further step.
    pub async fn unless_doomed<T>(&self, id: TaskId, mut work: Pin<&mut impl Future<Output = T>>) -> Option<T> {
        let is_doomed = || id.number < self.doomed_below.get();
        poll_fn(|context| if is_doomed() { Poll::Ready(None) } else { work.as_mut().poll(context).map(Some) }).await
    }

    /// Runs a task's work, which the other waits here need, and then removes the task. `None` if it is aborted.
    pub async fn run<T>(&self, id: TaskId, mut work: Pin<&mut impl Future<Output = T>>) -> Option<T> {
        let step = poll_fn(|context| {
            if self.with(id, |task| task.waker = None).is_none() {
                return Poll::Ready(None);
            }
            let step = work.as_mut().poll(context);
            if step.is_pending() {
                self.with(id, |task| task.waker = Some(context.waker().clone()));
            }
            step.map(Some)
        });
        step.await.inspect(|_| _ = self.remove(id.tag))
    }

    /// Waits for the earlier tasks that SAM-5 puts before this one.
    pub async fn turn(&self, id: TaskId) {
        let is_held = || {
            let by_tag = self.by_tag.borrow();
            let mut earlier = by_tag.values().filter(|task| task.number < id.number);
            match by_tag[&id.tag].attribute {
                Command::HEAD_OF_QUEUE => false,
                Command::ORDERED => earlier.next().is_some(),
                _ => earlier.any(Task::is_barrier),
            }
        };
        poll_fn(|_| if is_held() { Poll::Pending } else { Poll::Ready(()) }).await;
    }

    pub fn expect(&self, id: TaskId, burst: Box<Burst>) {
        self.with(id, |task| task.burst = Some(burst));
        self.expecting.update(|count| count + 1);
    }

    /// Waits for the end of the burst.
    pub async fn received(&self, id: TaskId) -> Result<Buffer, Sense> {
        let take = || self.with(id, |task| task.burst.take_if(|burst| !burst.is_open)).flatten();
        let burst = poll_fn(|_| take().map_or(Poll::Pending, Poll::Ready)).await;
        if burst.has_gap { Err(Sense::DATA_LOST) } else { Ok(burst.buffer) }
    }

    /// Data for a task that is not known is dropped, since that may have been aborted.
    pub fn receive(&self, header: &DataOut, data: &[u8]) -> Result<(), Fault> {
        let mut by_tag = self.by_tag.borrow_mut();
        let Some(task) = by_tag.get_mut(&header.task_tag) else { return Ok(()) };
        let burst = task.burst.as_mut().filter(|burst| burst.is_open && burst.transfer_tag == header.transfer_tag);
        let burst = burst.ok_or(Fault::protocol("data has come that was not asked for"))?;
        burst.has_gap |= header.data_sn != burst.next_data_sn;
        if !burst.has_gap {
            burst.append(header, data)?;
            self.supplied_bytes.update(|bytes| bytes + data.len());
        }
        if header.is_final {
            burst.is_open = false;
            self.expecting.update(|count| count - 1);
            task.wake();
        }
        Ok(())
    }

    fn with<T>(&self, id: TaskId, visit: impl FnOnce(&mut Task) -> T) -> Option<T> {
        self.by_tag.borrow_mut().get_mut(&id.tag).filter(|task| task.number == id.number).map(visit)
    }
}

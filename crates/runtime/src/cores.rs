//! A thread with a runtime of its own, to which other threads hand tasks.

use std::{io, thread};

use tokio::runtime::{Builder, LocalOptions, LocalRuntime};
use tokio::sync::mpsc;

/// Task polls between two looks at sockets and disks. Tokio's 61 would let a few busy tasks delay a finished flush.
const EVENT_INTERVAL: u32 = 16;
/// Threads per core for blocking calls, which is also the queue depth of a disk without io_uring.
const BLOCKING_THREADS_MAX: usize = 64;

type Starter = Box<dyn FnOnce() + Send>;

/// A handle to one runtime thread. The thread drops its tasks and ends when the last handle is gone.
#[derive(Clone)]
pub struct Core {
    starters: mpsc::UnboundedSender<Starter>,
}

impl Core {
    pub fn start(name: String) -> io::Result<Self> {
        let (starters, mut received) = mpsc::unbounded_channel::<Starter>();
        let (report, reported) = std::sync::mpsc::channel();
        thread::Builder::new().name(name).spawn(move || match runtime() {
            Ok(runtime) => runtime.block_on(async {
                let _ = report.send(Ok(()));
                while let Some(start) = received.recv().await {
                    start();
                }
            }),
            Err(error) => drop(report.send(Err(error))),
        })?;
        reported.recv().map_err(io::Error::other)??;
        Ok(Self { starters })
    }

    /// Calls `make` on this core and runs the future that it returns there.
    pub fn spawn<F: Future<Output = ()> + 'static>(&self, make: impl FnOnce() -> F + Send + 'static) {
        let start = Box::new(move || drop(tokio::task::spawn_local(make())));
        self.starters.send(start).expect("a core runs while it has a handle");
    }

    /// Like [`Core::spawn`], and gives the result. The work goes on even if the returned future is dropped.
    pub fn run<T: Send + 'static, F: Future<Output = T> + 'static, M: FnOnce() -> F + Send + 'static>(
        &self,
        make: M,
    ) -> impl Future<Output = T> + Send + use<T, F, M> {
        let (sender, receiver) = tokio::sync::oneshot::channel();
        self.spawn(move || async move { drop(sender.send(make().await)) });
        let alive = self.clone();
        async move {
            let result = receiver.await.expect("the task panicked");
            drop(alive);
            result
        }
    }
}

/// Turns the calling thread into a core until `future` ends.
pub fn block_on<T>(future: impl Future<Output = T>) -> io::Result<T> {
    Ok(runtime()?.block_on(future))
}

fn runtime() -> io::Result<LocalRuntime> {
    Builder::new_current_thread()
        .enable_all()
        .event_interval(EVENT_INTERVAL)
        .max_blocking_threads(BLOCKING_THREADS_MAX)
        .build_local(LocalOptions::default())
}

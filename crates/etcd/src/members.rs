//! Which member gets a request: the one that answered last, and soon the others too if it is slow or fails.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::future::select_all;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tonic::transport::Endpoint;

use crate::member::{Failure, Member};
use crate::wire::{AuthenticateRequest, StatusRequest};

/// What a dead or frozen member costs. Far above a healthy answer's time, and far below a lease's lifetime.
const HEDGE_DELAY: Duration = Duration::from_millis(100);
/// What a member has passed to a frozen leader stays stuck even after the election. Doubles with each timeout.
const ATTEMPT_PATIENCE: Duration = Duration::from_millis(500);
const RETRY_PAUSE: Duration = Duration::from_millis(50);
/// Outlasts an election, which takes up to two seconds with etcd's defaults, and a second one after a tie.
pub const CALL_PATIENCE: Duration = Duration::from_secs(5);
const VERSION_MIN: [u32; 2] = [3, 4];

pub struct Members {
    members: Vec<Member>,
    /// Also announces that its connection was replaced.
    preferred: watch::Sender<usize>,
}

impl Members {
    pub fn new(
        endpoints: &[Endpoint],
        prefix: &str,
        credentials: &Option<AuthenticateRequest>,
        cluster: &Arc<OnceLock<u64>>,
    ) -> Self {
        let member = |endpoint: &Endpoint| Member::new(endpoint.clone(), prefix, credentials.clone(), cluster.clone());
        Self { members: endpoints.iter().map(member).collect(), preferred: watch::Sender::new(0) }
    }

    /// Changes when requests go over another connection than before.
    pub fn moves(&self) -> watch::Receiver<usize> {
        self.preferred.subscribe()
    }

    /// For a request that may be repeated freely. Gives the first success or final failure.
    pub async fn race<'a, T, A: Future<Output = Result<T, Failure>>>(
        &'a self,
        patience: Duration,
        attempt: impl Fn(&'a Member) -> A,
    ) -> Result<T, Failure> {
        let (first, count) = (*self.preferred.borrow(), self.members.len());
        let causes = Mutex::new(vec![String::from("no answer"); count]);
        let (attempt, causes) = (&attempt, &causes);
        let runners = (0..count).map(|rank| {
            Box::pin(async move {
                // Even a sleep of no length would wait for the timer's next tick.
                if rank > 0 {
                    sleep(HEDGE_DELAY * rank as u32).await;
                }
                let (index, mut patience) = ((first + rank) % count, ATTEMPT_PATIENCE);
                loop {
                    match timeout(patience, attempt(&self.members[index])).await {
                        Ok(Err(Failure::Passing(cause))) => causes.lock()[index] = cause,
                        Ok(outcome) => return (index, outcome),
                        Err(_) => {
                            self.members[index].disconnect();
                            self.preferred.send_if_modified(|preferred| *preferred == index);
                            patience *= 2;
                        }
                    }
                    sleep(RETRY_PAUSE).await;
                }
            })
        });
        let Ok(((index, outcome), ..)) = timeout(patience, select_all(runners)).await else {
            let causes = causes.lock();
            let named = self.members.iter().zip(&*causes).map(|(member, cause)| format!("{} ({cause})", member.name()));
            return Err(Failure::Passing(Vec::from_iter(named).join(", ")));
        };
        if outcome.is_ok() && index != first {
            self.preferred.send_replace(index);
        }
        outcome
    }

    /// For a request that must not be repeated, or is costly: a member that has just shown that it can serve.
    pub async fn pick(&self) -> Result<&Member, Failure> {
        self.race(CALL_PATIENCE, |member| async move { member.probe(0).await.map(|_| member) }).await
    }

    pub async fn greet(&self) -> Result<(), Failure> {
        self.race(CALL_PATIENCE, |member| async move {
            member.probe(0).await?;
            match member.call(StatusRequest {}).await {
                Ok(status) => check_version(&status.version),
                // Only releases after 3.4 keep their status from some users.
                Err(Failure::Final(_)) => Ok(()),
                Err(failure) => Err(failure),
            }
        })
        .await
    }
}

fn check_version(version: &str) -> Result<(), Failure> {
    if version.split('.').map(|number| number.parse().unwrap_or(0)).lt(VERSION_MIN) {
        let [major, minor] = VERSION_MIN;
        return Err(Failure::refusal(format!("its version, {version}, is too old; install {major}.{minor} or later")));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    #[test]
    fn versions_before_3_4_are_refused() {
        let accepted = ["2.9.9", "3.3.27", "3.4.0", "3.10.1", "4.0.0-rc.1"].map(|v| super::check_version(v).is_ok());
        assert_eq!(accepted, [false, false, true, true, true]);
    }
}

//! SCSI reservations, as a state machine. The volume's owner journals the state, and asks it about every request.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// The path between one initiator port and one target port.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Nexus(pub Arc<str>);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Denial {
    Conflict,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Action {
    Reserve,
    Release,
}

pub type Outcome = Result<(), Denial>;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reservations {
    holder: Option<Nexus>,
}

impl Reservations {
    /// A client of another protocol has no nexus, and counts as an initiator that is not registered.
    pub fn permits(&self, nexus: Option<&Nexus>, _access: Access) -> Result<(), Denial> {
        if self.holder.is_none() || self.holder.as_ref() == nexus { Ok(()) } else { Err(Denial::Conflict) }
    }

    pub fn apply(&mut self, nexus: Option<&Nexus>, action: &Action) -> Outcome {
        self.permits(nexus, Access::Write)?;
        self.holder = nexus.filter(|_| matches!(action, Action::Reserve)).cloned();
        Ok(())
    }
}

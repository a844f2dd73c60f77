//! SCSI reservations, as a state machine: the persistent ones of SPC-4, and the older RESERVE and RELEASE.
//!
//! The volume's owner journals the state, and asks it about every request. What one initiator does to another is left
//! here as an attention, which stops the other's next request through whichever node it comes.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::limits::{ATTENTIONS_MAX, REGISTRANTS_MAX};

/// The path between one initiator port and one target port.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Nexus(pub Arc<str>);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// No reservation forbids it, as with asking for the size.
    Describe,
    /// Only another's RESERVE forbids it, as with asking whether the volume is ready.
    Probe,
    Read,
    Write,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Denial {
    Conflict,
    /// It stops every request of the nexus until [`Action::Heed`].
    Attention(Attention),
    /// The holder named another kind than it holds.
    WrongRelease,
    /// A preemption names no key, or no kind where it needs one.
    Incomplete,
    /// There are [`REGISTRANTS_MAX`] already.
    Full,
}

/// What has happened to a nexus, by SPC-4's names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Attention {
    /// It has lost its RESERVE, or is registered and another has reset the volume.
    Reset,
    ReservationsPreempted,
    ReservationsReleased,
    RegistrationsPreempted,
}

/// One of the six types of persistent reservation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Kind {
    /// Otherwise it forbids only writes.
    pub forbids_reads: bool,
    pub sharing: Sharing,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Sharing {
    HolderOnly,
    /// One holds it, and all registrants have access.
    RegistrantsOnly,
    /// All registrants hold it, until the last one leaves.
    AllRegistrants,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Action {
    /// RESERVE(6). It lapses unless it is kept.
    Reserve,
    Release,
    /// Extends a RESERVE. It is a conflict if the nexus has none.
    Keep,
    /// The session has ended, and a RESERVE with it.
    Leave,
    /// Ends anybody's RESERVE. Persistent reservations stay, and the other registrants are told.
    Reset,
    /// The initiator is being told.
    Heed(Attention),
    /// `key` must be the present one, or zero for none, unless it is left out. A `new_key` of zero unregisters.
    Register {
        key: Option<u64>,
        new_key: u64,
    },
    /// What only a registrant can do, with its key.
    Persistent {
        key: u64,
        change: Change,
    },
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Change {
    Reserve(Kind),
    Release(Kind),
    Clear,
    /// The kind is needed only if the reservation is taken over.
    Preempt {
        victim: u64,
        kind: Option<Kind>,
    },
}

pub type Outcome = Result<(), Denial>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Registrant {
    pub nexus: Nexus,
    pub key: u64,
    pub is_holder: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reservations {
    /// Who has a RESERVE. There is none while anybody is registered.
    reserver: Option<Nexus>,
    resets: u32,
    generation: u32,
    registrants: Vec<Registrant>,
    /// There is one exactly while a registrant is a holder.
    kind: Option<Kind>,
    /// The oldest first.
    attentions: Vec<(Nexus, Attention)>,
}

impl Reservations {
    pub fn reserver(&self) -> Option<&Nexus> {
        self.reserver.as_ref()
    }

    /// Changes with every reset, so that a session can notice one that has cost it nothing.
    pub fn resets(&self) -> u32 {
        self.resets
    }

    /// Counts the changes to the registrations.
    pub fn generation(&self) -> u32 {
        self.generation
    }

    pub fn registrants(&self) -> &[Registrant] {
        &self.registrants
    }

    pub fn kind(&self) -> Option<Kind> {
        self.kind
    }

    /// A client of another protocol has no nexus, and counts as an initiator that is not registered.
    pub fn permits(&self, nexus: Option<&Nexus>, access: Access) -> Result<(), Denial> {
        if let Some((_, attention)) = self.attentions.iter().find(|(waiting, _)| Some(waiting) == nexus) {
            return Err(Denial::Attention(*attention));
        }
        require(match (access, self.kind) {
            (Access::Describe, _) => true,
            (_, None) => self.reserver.is_none() || self.reserver.as_ref() == nexus,
            (Access::Probe, _) | (Access::Read, Some(Kind { forbids_reads: false, .. })) => true,
            _ => self.is_admitted(nexus),
        })
    }

    /// A denial changes nothing.
    pub fn apply(&mut self, nexus: Option<&Nexus>, action: &Action) -> Outcome {
        let nexus = nexus.ok_or(Denial::Conflict)?;
        let is_reserver = self.reserver.as_ref() == Some(nexus);
        if !matches!(action, Action::Keep | Action::Leave | Action::Reset | Action::Heed(_)) {
            self.permits(Some(nexus), Access::Describe)?;
        }
        match *action {
            Action::Reserve | Action::Release if !self.registrants.is_empty() => {
                require(self.is_admitted(Some(nexus)))?;
            }
            Action::Reserve => {
                require(is_reserver || self.reserver.is_none())?;
                self.reserver = Some(nexus.clone());
            }
            Action::Release if is_reserver => self.reserver = None,
            Action::Leave if is_reserver => self.revoke(),
            Action::Release | Action::Leave => {}
            Action::Keep => require(is_reserver)?,
            Action::Reset => {
                self.revoke();
                self.alert_others(nexus, Attention::Reset);
                self.resets = self.resets.wrapping_add(1);
            }
            Action::Heed(heeded) => self.attentions.retain(|(waiting, it)| (waiting, *it) != (nexus, heeded)),
            Action::Register { key, new_key } => {
                require(self.reserver.is_none() && key.is_none_or(|key| key == self.key_of(nexus)))?;
                self.register(nexus, new_key)?;
                self.generation = self.generation.wrapping_add(1);
            }
            Action::Persistent { key, change } => {
                require(key != 0 && key == self.key_of(nexus))?;
                self.change(nexus, change)?;
                let is_counted = matches!(change, Change::Clear | Change::Preempt { .. });
                self.generation = self.generation.wrapping_add(is_counted.into());
            }
        }
        Ok(())
    }

    /// Ends a RESERVE that its holder has not released.
    pub(crate) fn revoke(&mut self) {
        if let Some(reserver) = self.reserver.take() {
            self.alert(reserver, Attention::Reset);
        }
    }

    fn registrant(&self, nexus: Option<&Nexus>) -> Option<&Registrant> {
        self.registrants.iter().find(|registrant| Some(&registrant.nexus) == nexus)
    }

    fn key_of(&self, nexus: &Nexus) -> u64 {
        self.registrant(Some(nexus)).map_or(0, |registrant| registrant.key)
    }

    fn is_shared(&self, sharing: Sharing) -> bool {
        self.kind.is_some_and(|kind| kind.sharing == sharing)
    }

    /// Whether there is a persistent reservation that gives the nexus full access.
    fn is_admitted(&self, nexus: Option<&Nexus>) -> bool {
        self.registrant(nexus).is_some_and(|it| it.is_holder || self.is_shared(Sharing::RegistrantsOnly))
    }

    fn register(&mut self, nexus: &Nexus, key: u64) -> Outcome {
        match (self.registrants.iter().position(|registrant| registrant.nexus == *nexus), key) {
            (None, 0) => {}
            (None, _) if self.registrants.len() >= REGISTRANTS_MAX => return Err(Denial::Full),
            (None, _) => {
                let is_holder = self.is_shared(Sharing::AllRegistrants);
                self.registrants.push(Registrant { nexus: nexus.clone(), key, is_holder });
            }
            (Some(_), 0) => self.remove(nexus, Attention::RegistrationsPreempted, |it| it.nexus == *nexus),
            (Some(index), _) => self.registrants[index].key = key,
        }
        Ok(())
    }

    fn change(&mut self, nexus: &Nexus, change: Change) -> Outcome {
        let is_holder = self.registrant(Some(nexus)).is_some_and(|registrant| registrant.is_holder);
        match change {
            Change::Reserve(kind) if self.kind.is_none() => self.establish(nexus, kind),
            Change::Reserve(kind) => require(is_holder && self.kind == Some(kind))?,
            Change::Release(_) if !is_holder => {}
            Change::Release(kind) if self.kind != Some(kind) => return Err(Denial::WrongRelease),
            Change::Release(_) => self.release(nexus),
            Change::Clear => self.remove(nexus, Attention::ReservationsPreempted, |_| true),
            Change::Preempt { victim, kind } => self.preempt(nexus, victim, kind)?,
        }
        Ok(())
    }

    fn preempt(&mut self, nexus: &Nexus, victim: u64, kind: Option<Kind>) -> Outcome {
        let is_takeover = match self.is_shared(Sharing::AllRegistrants) {
            true => victim == 0,
            false => self.registrants.iter().any(|it| it.is_holder && it.key == victim),
        };
        if is_takeover {
            let kind = kind.ok_or(Denial::Incomplete)?;
            let earlier = self.kind;
            self.establish(nexus, kind);
            let is_victim = |it: &Registrant| it.nexus != *nexus && (victim == 0 || it.key == victim);
            self.remove(nexus, Attention::RegistrationsPreempted, is_victim);
            if earlier != Some(kind) {
                self.alert_others(nexus, Attention::ReservationsReleased);
            }
        } else if victim == 0 {
            return Err(Denial::Incomplete);
        } else {
            require(self.registrants.iter().any(|it| it.key == victim))?;
            self.remove(nexus, Attention::RegistrationsPreempted, |it| it.key == victim);
        }
        Ok(())
    }

    fn establish(&mut self, holder: &Nexus, kind: Kind) {
        self.kind = Some(kind);
        for registrant in &mut self.registrants {
            registrant.is_holder = kind.sharing == Sharing::AllRegistrants || registrant.nexus == *holder;
        }
    }

    fn release(&mut self, actor: &Nexus) {
        self.registrants.iter_mut().for_each(|registrant| registrant.is_holder = false);
        if self.kind.take().is_some_and(|kind| kind.sharing != Sharing::HolderOnly) {
            self.alert_others(actor, Attention::ReservationsReleased);
        }
    }

    /// The reservation goes with its last holder.
    fn remove(&mut self, actor: &Nexus, attention: Attention, is_removed: impl Fn(&Registrant) -> bool) {
        let removed: Vec<_> = self.registrants.extract_if(.., |registrant| is_removed(registrant)).collect();
        removed.into_iter().filter(|it| it.nexus != *actor).for_each(|it| self.alert(it.nexus, attention));
        if !self.registrants.iter().any(|registrant| registrant.is_holder) {
            self.release(actor);
        }
    }

    fn alert_others(&mut self, actor: &Nexus, attention: Attention) {
        let others: Vec<_> = self.registrants.iter().map(|it| it.nexus.clone()).filter(|it| it != actor).collect();
        others.into_iter().for_each(|nexus| self.alert(nexus, attention));
    }

    fn alert(&mut self, nexus: Nexus, attention: Attention) {
        let entry = (nexus, attention);
        if !self.attentions.contains(&entry) {
            self.attentions.drain(..usize::from(self.attentions.len() >= ATTENTIONS_MAX));
            self.attentions.push(entry);
        }
    }
}

fn require(is_permitted: bool) -> Outcome {
    if is_permitted { Ok(()) } else { Err(Denial::Conflict) }
}

//! One volume as any node knows it: its description, its clients here, and the open volume if this node owns it.

use std::net::IpAddr;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Weak};

use parking_lot::{Mutex, RwLock};
use tokio::sync::{Notify, watch};
use weft_socket::Share;

use crate::limits::SLOTS;
use crate::{ATTACHMENTS_MAX, Attachment, Description, Ending, Protocol, Volume};

pub struct Listing {
    pub(crate) id: u64,
    description: watch::Sender<Arc<Description>>,
    open: RwLock<Option<Arc<Volume>>>,
    /// `None` once the volume is deleted.
    attachments: Mutex<Option<Vec<Weak<Attachment>>>>,
    /// It was opened here, or may have another owner.
    pub(crate) moved: Notify,
    pub(crate) slots: [tokio::sync::Mutex<()>; SLOTS],
    pub(crate) next_slot: AtomicUsize,
    share: Share,
}

impl Listing {
    pub(crate) fn new(description: Description) -> Self {
        Self {
            id: description.id,
            description: watch::Sender::new(description.into()),
            open: RwLock::default(),
            attachments: Some(Vec::new()).into(),
            moved: Notify::new(),
            slots: Default::default(),
            next_slot: AtomicUsize::new(0),
            share: Share::default(),
        }
    }

    pub fn description(&self) -> Arc<Description> {
        self.description.borrow().clone()
    }

    /// Its part of this node's memory for buffers, over all protocols.
    pub fn share(&self) -> &Share {
        &self.share
    }

    /// Tells of each later description, such as one with another size.
    pub fn watch(&self) -> watch::Receiver<Arc<Description>> {
        self.description.subscribe()
    }

    /// The volume, if it is open on this node.
    pub fn volume(&self) -> Option<Arc<Volume>> {
        self.open.read().clone()
    }

    /// With the volume when this node has opened it, and without when it has stopped owning it.
    pub fn set_volume(&self, volume: Option<Arc<Volume>>) {
        *self.open.write() = volume;
        self.follow_limits();
        self.moved.notify_waiters();
    }

    /// The clients that are connected to this node.
    pub fn attachments(&self) -> Vec<Arc<Attachment>> {
        self.attachments.lock().iter().flatten().filter_map(Weak::upgrade).collect()
    }

    /// Whether a client may attach. One without an address has come through a Unix socket.
    pub fn admit(&self, protocol: Protocol, address: Option<IpAddr>) -> Result<(), Ending> {
        let (Some(address), description) = (address, self.description()) else { return Ok(()) };
        if !description.settings.allows(address) {
            Err(Ending::NotAdmitted(address.to_canonical()))
        } else if description.settings.chap.is_some() && protocol != Protocol::Iscsi {
            Err(Ending::Unproven)
        } else {
            Ok(())
        }
    }

    pub(crate) fn enrol(&self, attachment: &Arc<Attachment>) -> Result<(), Ending> {
        // Under the lock, so that it meets either the new settings here, or the review that follows them.
        let mut attachments = self.attachments.lock();
        let attachments = attachments.as_mut().ok_or(Ending::Deleted)?;
        self.admit(attachment.client().protocol, attachment.client().address)?;
        attachments.retain(|attachment| attachment.strong_count() > 0);
        if attachments.len() >= ATTACHMENTS_MAX {
            return Err(Ending::Crowded);
        }
        attachments.push(Arc::downgrade(attachment));
        Ok(())
    }

    /// Clients that are no longer admitted are cut off.
    pub(crate) fn describe(&self, description: Description) {
        if *self.description() == description {
            return;
        }
        self.description.send_replace(description.into());
        self.follow_limits();
        for attachment in self.attachments() {
            if let Err(ending) = self.admit(attachment.client().protocol, attachment.client().address) {
                attachment.end(ending);
            }
        }
    }

    pub(crate) fn delete(&self) {
        let attachments = self.attachments.lock().take();
        for attachment in attachments.iter().flatten().filter_map(Weak::upgrade) {
            attachment.end(Ending::Deleted);
        }
        self.set_volume(None);
    }

    fn follow_limits(&self) {
        if let Some(volume) = self.volume() {
            volume.gate.lock().pace.follow(&self.description().settings);
        }
    }
}

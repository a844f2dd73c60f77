//! Block volumes: sectors, access, rate limits and reservations, once for every block protocol.
//!
//! A protocol finds a volume in [`Volumes`], and attaches its client. The [`Attachment`] reaches the [`Volume`] on
//! whichever node owns it, and waits while none does. Every change is durable on all copies before it is answered.

mod attachment;
mod call;
mod error;
mod forward;
mod gate;
mod layout;
mod limits;
mod listing;
mod nearness;
mod pace;
mod pieces;
mod requests;
pub mod reservation;
mod sectors;
mod settings;
mod volume;
mod volumes;

pub use attachment::{Attachment, Client, Protocol};
pub use error::{Ending, Error, OpenError};
pub use forward::Routes;
pub use limits::{
    ATTACHMENTS_MAX, COMPARED_BYTES_MAX, PHYSICAL_SECTOR_BYTES, PIECE_BYTES, REGISTRANTS_MAX, REPEATED_BYTES_MAX,
    REQUEST_BYTES_MAX, RESERVE_LIFETIME, SECTOR_BYTES, VOLUME_BYTES_MAX,
};
pub use listing::Listing;
pub use pieces::{PieceError, merge};
pub use sectors::{Run, compare};
pub use settings::{Chap, Description, Settings};
pub use volume::Volume;
pub use volumes::Volumes;
pub use weft_shard::Chunks;

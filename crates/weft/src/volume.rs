//! `weft volume`

use std::path::Path;

use anyhow::{Result, ensure};
use weft_api::Client;
use weft_node::{Resize, SECTOR_BYTES, VolumeChange, VolumeInfo};

use crate::share::home;
use crate::terminal::{confirm, note};
use crate::volume_arguments::VolumeCommand;
use crate::{print, text, volume_image, volume_text};

pub async fn run(data: &Path, command: VolumeCommand) -> Result<()> {
    let client = Client::new(data.to_owned());
    let in_words = |volume: &VolumeInfo| volume_text::volume(volume, data);
    match command {
        VolumeCommand::List(format) => format.print(&client.volumes().await?, |volumes| volume_text::volumes(volumes)),
        VolumeCommand::Show { name, format } => format.print(&client.volume(&name).await?, in_words),
        VolumeCommand::Create { name, size, settings } => {
            let size_bytes = size.bytes()?;
            let change = VolumeChange { size_bytes: Some(size_bytes), ..settings.change()? };
            let volume = client.create_volume(&name, &change).await?;
            note_rounding(size_bytes, &volume);
            settings.format.print(&volume, in_words)
        }
        VolumeCommand::Set { name, settings } => {
            let change = settings.change()?;
            ensure!(change != VolumeChange::default(), "nothing to change; see weft volume set --help");
            settings.format.print(&client.set_volume(&name, &change).await?, in_words)
        }
        VolumeCommand::Resize { name, size, shrink, format } => {
            let size_bytes = size.bytes()?;
            let volume = client.resize_volume(&name, Resize { size_bytes, shrink }).await?;
            note_rounding(size_bytes, &volume);
            format.print(&volume, |volume| format!("The volume {name} has {}.", volume_text::exact(volume.size_bytes)))
        }
        VolumeCommand::Move { name, node, format } => {
            let volume = client.move_volume(&name, home(&client, &node).await?).await?;
            format.print(&volume, |volume| format!("The volume {name} is on node {}.", text::owner(&volume.placement)))
        }
        VolumeCommand::Import(import) => volume_image::import(&client, data, import).await,
        VolumeCommand::Export(export) => volume_image::export(&client, export).await,
        VolumeCommand::Delete { name, yes } => {
            if !yes {
                let stored_bytes = client.volume(&name).await?.stored_bytes;
                let content = stored_bytes.map_or(String::new(), |bytes| format!(" ({})", text::size(bytes)));
                let question = format!("Delete the volume {name} and all its data{content}? This cannot be undone.");
                confirm(&question, &format!("{name} was not deleted"))?;
            }
            client.delete_volume(&name).await?;
            print(&format!("Deleted the volume {name}."))
        }
    }
}

fn note_rounding(asked_bytes: u64, VolumeInfo { size_bytes, .. }: &VolumeInfo) {
    if !asked_bytes.is_multiple_of(SECTOR_BYTES.into()) {
        note(&format!("{asked_bytes} bytes are rounded up to {size_bytes}, for whole sectors of {SECTOR_BYTES}."));
    }
}

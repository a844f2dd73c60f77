//! The fixed newstyle handshake, from the greeting to an attached volume.
//!
//! A volume that does not admit the client looks to it like one that does not exist. The node's log says which it was.

use std::sync::Arc;

use tokio::io::{self, AsyncReadExt, AsyncWriteExt};
use weft_socket::{Closed, Stream};
use weft_volume::{Attachment, Ending, PHYSICAL_SECTOR_BYTES, Protocol, REQUEST_BYTES_MAX, SECTOR_BYTES};

use crate::limits::{OPTION_BYTES_MAX, REFUSALS_MAX};
use crate::server::Visitor;
use crate::wire::option_reply::{
    ACK, ERR_INVALID, ERR_POLICY, ERR_TOO_BIG, ERR_UNKNOWN, ERR_UNSUP, INFO, META_CONTEXT, SERVER,
};
use crate::wire::{
    BASE_ALLOCATION, BlockSizes, ClientFlags, Context, ContextRequest, EXPORT_PADDING, Export, Greeting, InfoRequest,
    OptionReply, OptionRequest, counted, export_flag, handshake_flag, info, option,
};

pub const ALLOCATION_CONTEXT: Context = Context { id: 1 };
const FLAGS: u16 = handshake_flag::FIXED_NEWSTYLE | handshake_flag::NO_ZEROES;

/// What client and server have agreed on.
pub struct Terms {
    pub attachment: Arc<Attachment>,
    pub is_structured: bool,
    pub has_allocation_context: bool,
}

/// An option's error reply, and its text.
type Refusal = (u32, String);

struct Handshake<'a> {
    visitor: &'a Visitor<'a>,
    is_padded: bool,
    is_structured: bool,
    /// The export for which the client has selected the context.
    context_name: Option<Vec<u8>>,
    refusals: usize,
    /// The one that is being answered.
    option: u32,
    output: Vec<u8>,
}

/// `None` if the client ends it in good order.
pub async fn negotiate(stream: &mut dyn Stream, visitor: &Visitor<'_>) -> Result<Option<Terms>, Closed> {
    stream.write_all(&Greeting { flags: FLAGS }.encode()).await?;
    let flags = ClientFlags::decode(&mut &receive(stream, ClientFlags::BYTES).await?[..]);
    let flags = flags.filter(|client| client.flags & !u32::from(FLAGS) == 0);
    let flags = flags.ok_or_else(|| Closed::because("its handshake has unknown flags"))?.flags;
    let mut handshake = Handshake {
        visitor,
        is_padded: flags & u32::from(handshake_flag::NO_ZEROES) == 0,
        is_structured: false,
        context_name: None,
        refusals: 0,
        option: 0,
        output: Vec::new(),
    };
    while handshake.refusals < REFUSALS_MAX {
        let request = OptionRequest::decode(&mut &receive(stream, OptionRequest::BYTES).await?[..]);
        let OptionRequest { option, length } = request.ok_or_else(|| Closed::because("not an NBD option"))?;
        handshake.option = option;
        if option == option::SET_META_CONTEXT {
            handshake.context_name = None;
        }
        let answer = if length <= OPTION_BYTES_MAX {
            handshake.answer(&receive(stream, length as usize).await?)
        } else {
            io::copy(&mut stream.take(length.into()), &mut io::sink()).await?;
            Err((ERR_TOO_BIG, format!("an option may have at most {OPTION_BYTES_MAX} bytes")))
        };
        let terms = match answer {
            Ok(terms) => terms,
            // It is the one option that has no error reply.
            Err((_, text)) if option == option::EXPORT_NAME => return Err(Closed::because(text)),
            Err((kind, text)) => {
                handshake.reply(kind, &[text.as_bytes()]);
                None
            }
        };
        stream.write_all(&std::mem::take(&mut handshake.output)).await?;
        if terms.is_some() || option == option::ABORT {
            return Ok(terms);
        }
    }
    Err(Closed::because("it was refused too many volumes"))
}

async fn receive(stream: &mut dyn Stream, bytes: usize) -> io::Result<Vec<u8>> {
    let mut received = vec![0; bytes];
    stream.read_exact(&mut received).await.map(|_| received)
}

fn malformed() -> Refusal {
    (ERR_INVALID, "the option's data is malformed".into())
}

impl Handshake<'_> {
    fn reply(&mut self, kind: u32, parts: &[&[u8]]) {
        let data = parts.concat();
        self.output.extend(OptionReply { option: self.option, kind, length: data.len() as u32 }.encode());
        self.output.extend(data);
    }

    fn answer(&mut self, data: &[u8]) -> Result<Option<Terms>, Refusal> {
        let mut terms = None;
        match self.option {
            option::EXPORT_NAME => return self.enter(data).map(Some),
            option::ABORT => {}
            option::LIST | option::STRUCTURED_REPLY if !data.is_empty() => return Err(malformed()),
            option::LIST => self.list(),
            option::STRUCTURED_REPLY => self.is_structured = true,
            option::INFO => drop(self.inform(data)?),
            option::GO => terms = Some(self.inform(data)?),
            option::LIST_META_CONTEXT | option::SET_META_CONTEXT => self.contexts(data)?,
            option::STARTTLS => return Err((ERR_UNSUP, "Weft does not offer TLS for NBD".into())),
            option => return Err((ERR_UNSUP, format!("Weft does not know option {option}"))),
        }
        self.reply(ACK, &[]);
        Ok(terms)
    }

    fn list(&mut self) {
        for listing in self.visitor.volumes.list() {
            if listing.admit(Protocol::Nbd, self.visitor.address).is_ok() {
                self.reply(SERVER, &[&counted(listing.description().name.as_bytes())]);
            }
        }
    }

    fn enter(&mut self, name: &[u8]) -> Result<Terms, Refusal> {
        let terms = self.attach(name)?;
        self.output.extend(terms.export().encode());
        if self.is_padded {
            self.output.extend(EXPORT_PADDING);
        }
        Ok(terms)
    }

    fn inform(&mut self, data: &[u8]) -> Result<Terms, Refusal> {
        let InfoRequest { name, wanted } = InfoRequest::decode(data).ok_or_else(malformed)?;
        let terms = self.attach(name)?;
        if wanted.contains(&info::NAME) {
            self.reply(INFO, &[&info::NAME.to_be_bytes(), terms.attachment.listing().description().name.as_bytes()]);
        }
        let sizes = BlockSizes { minimum: SECTOR_BYTES, preferred: PHYSICAL_SECTOR_BYTES, maximum: REQUEST_BYTES_MAX };
        self.reply(INFO, &[&info::BLOCK_SIZE.to_be_bytes(), &sizes.encode()]);
        self.reply(INFO, &[&info::EXPORT.to_be_bytes(), &terms.export().encode()]);
        Ok(terms)
    }

    /// Every volume has the same, so the name is not looked up.
    fn contexts(&mut self, data: &[u8]) -> Result<(), Refusal> {
        let ContextRequest { name, queries } = ContextRequest::decode(data).ok_or_else(malformed)?;
        let is_named = queries.contains(&BASE_ALLOCATION);
        if self.option == option::LIST_META_CONTEXT {
            if is_named || queries.is_empty() || queries.contains(&&b"base:"[..]) {
                self.reply(META_CONTEXT, &[&Context::default().encode(), BASE_ALLOCATION]);
            }
        } else if !self.is_structured {
            return Err((ERR_INVALID, "a metadata context needs structured replies".into()));
        } else if is_named {
            self.context_name = Some(name.into());
            self.reply(META_CONTEXT, &[&ALLOCATION_CONTEXT.encode(), BASE_ALLOCATION]);
        }
        Ok(())
    }

    fn attach(&mut self, name: &[u8]) -> Result<Terms, Refusal> {
        let listing = str::from_utf8(name).ok().and_then(|name| self.visitor.volumes.by_name(name));
        let attached = listing.map(|listing| self.visitor.attach(listing));
        self.refusals += usize::from(!matches!(attached, Some(Ok(_))));
        match (attached, self.visitor.address) {
            (Some(Ok(attachment)), _) => {
                let has_allocation_context = self.context_name.as_deref() == Some(name);
                Ok(Terms { attachment, is_structured: self.is_structured, has_allocation_context })
            }
            (Some(Err(ending @ Ending::Crowded)), _) => Err((ERR_POLICY, ending.to_string())),
            _ if name.is_empty() => Err((ERR_UNKNOWN, "there is no default export: name a volume".into())),
            (_, Some(address)) => Err((ERR_UNKNOWN, format!("no volume of that name admits {address} over NBD"))),
            (_, None) => Err((ERR_UNKNOWN, "there is no volume of that name".into())),
        }
    }
}

impl Terms {
    fn export(&self) -> Export {
        use export_flag::*;
        let changes = SEND_FLUSH | SEND_FUA | SEND_TRIM | SEND_WRITE_ZEROES | SEND_FAST_ZERO;
        let flags = HAS_FLAGS | CAN_MULTI_CONN | SEND_CACHE | changes | if self.is_structured { SEND_DF } else { 0 };
        Export { size: self.attachment.listing().description().size_bytes, flags }
    }
}

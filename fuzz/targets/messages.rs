//! Every decoder of RPC, NFS, MOUNT, NLM, NSM and the portmapper. The first byte chooses one.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    if let Some((&choice, message)) = input.split_first()
        && let Some((_, check)) = weft_fuzz::CHECKS.get(usize::from(choice))
    {
        check(&bytes::Bytes::copy_from_slice(message));
    }
});

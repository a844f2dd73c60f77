//! The settings to paste.

use std::process::Command;

use weft_vhost::Recipe;

const AWKWARD: &str = "/a,b/it's <$HOME> & \"so\"\n.vhost";

#[test]
fn a_shell_hands_qemu_the_path_with_its_commas_doubled() {
    let script = format!("printf '%s|' {}", Recipe::new("my disk", AWKWARD).qemu_disk);
    assert_eq!(
        String::from_utf8(Command::new("sh").args(["-c", &script]).output().unwrap().stdout).unwrap(),
        "-chardev|socket,id=weft-my_disk,path=/a,,b/it's <$HOME> & \"so\"\n.vhost,reconnect=1|\
         -device|vhost-user-blk-pci,chardev=weft-my_disk,num-queues=4|"
    );
    assert!(!Recipe::new("disk", "/data/disk.vhost").qemu_disk.contains('\''));
}

#[test]
fn the_path_cannot_leave_its_xml_attribute() {
    let xml = Recipe::new("disk", AWKWARD).libvirt_disk;
    assert!(xml.contains("path='/a,b/it&#39;s &#60;$HOME&#62; &#38; &#34;so&#34;&#10;.vhost'>"), "{xml}");
}

#[test]
fn the_option_is_also_given_as_newer_versions_of_qemu_need_it() {
    let recipe = Recipe::new("disk", "/disk.vhost");
    assert!(
        recipe.qemu_disk.contains("reconnect=1 ") && recipe.qemu_note.contains("reconnect-ms=1000 for reconnect=1.")
    );
}

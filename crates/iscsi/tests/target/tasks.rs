use weft_iscsi::wire::{Command, TaskRequest, TaskResponse};
use weft_iscsi::{Sense, WINDOW};

use crate::MIB;
use crate::initiator::{GOOD, READ, TEST_UNIT_READY, WRITE, fails, on_range};
use crate::nodes::Nodes;

const ABORTS: [u8; 5] = [
    TaskRequest::ABORT_TASK,
    TaskRequest::ABORT_TASK_SET,
    TaskRequest::CLEAR_TASK_SET,
    TaskRequest::LOGICAL_UNIT_RESET,
    TaskRequest::TARGET_WARM_RESET,
];

#[test]
fn an_aborted_write_that_waited_for_an_owner_never_lands() {
    let nodes = Nodes::start(MIB);
    let listing = nodes.rig.volumes.by_name("disk").unwrap();
    for function in ABORTS {
        let (mut initiator, volume) = (nodes.session(0, "a", ""), listing.volume());
        assert_eq!(initiator.write(0, &[1; 512]), GOOD);
        listing.set_volume(None);
        let command = initiator.command(&on_range(WRITE, 0, 512), true, 512);
        initiator.send(command, &[2; 512]);
        initiator.begin_managing(function, &command);
        // Until there is an owner, the abort is not certain.
        initiator.ping();
        listing.set_volume(volume);
        assert_eq!(initiator.managed(), TaskResponse::COMPLETE);
        let is_reset = function >= TaskRequest::LOGICAL_UNIT_RESET;
        assert_eq!(initiator.ask(TEST_UNIT_READY, 0), if is_reset { fails(Sense::RESET) } else { GOOD });
        assert_eq!(initiator.read(0, 512), Ok(vec![1; 512]));
    }
}

#[test]
fn an_aborted_write_that_was_held_up_between_nodes_never_lands() {
    let nodes = Nodes::start(MIB);
    for function in ABORTS {
        // It reads through a session that is older than the abort, since a new one would fence the write too.
        let [mut witness, mut initiator] = [0, 1].map(|node| nodes.session(node, "a", ""));
        assert_eq!([witness.write(0, &[1; 512]), initiator.write(0, &[1; 512])], [GOOD, GOOD]);
        let (trapped, command) = (nodes.trap(), initiator.command(&on_range(WRITE, 0, 512), true, 512));
        initiator.send(command, &[2; 512]);
        let write = trapped.recv().unwrap();
        assert_eq!(initiator.manage(function, &command), TaskResponse::COMPLETE);
        nodes.deliver(write);
        assert_eq!(witness.read(0, 512), Ok(vec![1; 512]));
    }
}

#[test]
fn an_abort_hits_only_its_task_and_reopens_the_window() {
    let nodes = Nodes::start(MIB);
    let mut initiator = nodes.session(0, "a", "");
    let writes = Vec::from_iter((0..WINDOW).map(|_| initiator.begin_write(512)));
    assert_eq!(initiator.ping().max_cmd_sn, initiator.cmd_sn - 1);
    assert_eq!(initiator.manage(TaskRequest::ABORT_TASK, &writes[0].0), TaskResponse::COMPLETE);
    assert_eq!(initiator.ping().max_cmd_sn, initiator.cmd_sn);
    initiator.supply(&writes[1].1, &[1; 512]);
    initiator.supply(&writes[0].1, &[2; 512]);
    assert_eq!(initiator.finish(&[]), GOOD);
    assert_eq!(initiator.read(0, 512), Ok(vec![1; 512]));

    assert_eq!(initiator.manage(TaskRequest::ABORT_TASK, &writes[1].0), TaskResponse::NO_SUCH_TASK);
    let unsent = initiator.command(TEST_UNIT_READY, false, 0);
    assert_eq!(initiator.manage(TaskRequest::ABORT_TASK, &unsent), TaskResponse::COMPLETE);
    assert_eq!(initiator.manage(7, &unsent), TaskResponse::NOT_SUPPORTED);
    initiator.log_out();
}

#[test]
fn an_ordered_command_waits_for_earlier_ones_and_holds_up_later_ones() {
    let nodes = Nodes::start(MIB);
    let mut initiator = nodes.session(0, "a", "");
    let (_, request) = initiator.begin_write(512);
    for attribute in [Command::ORDERED, Command::SIMPLE, Command::HEAD_OF_QUEUE] {
        let command = initiator.command(&on_range(READ, 0, 512), false, 512);
        initiator.send(Command { attribute, ..command }, &[]);
    }
    assert_eq!(initiator.finish(&[]), Ok(vec![0; 512]));
    initiator.ping();
    initiator.supply(&request, &[1; 512]);
    assert_eq!([(); 3].map(|()| initiator.finish(&[])), [GOOD, Ok(vec![1; 512]), Ok(vec![1; 512])]);
}

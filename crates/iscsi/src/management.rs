//! Task management. An abort is answered only when none of the aborted changes can land any more.
//!
//! Each session has a task set of its own, and a target has one unit. So a reset is an abort of the set that also ends
//! a RESERVE, and of which the other initiators hear. Their sessions then fail their own tasks.

use weft_socket::{Closed, Step};

use crate::LUN;
use crate::limits::IMMEDIATE_MAX;
use crate::link::is_before;
use crate::scsi::Unit;
use crate::session::{Request, Session};
use crate::wire::{TaskRequest, TaskResponse};

impl<'a> Session<'a> {
    pub fn accept_management(&self, unit: &'a Unit, request: &TaskRequest) -> Step<Request<'a>> {
        let &TaskRequest { function, lun, task_tag, referenced_tag, cmd_sn, ref_cmd_sn, .. } = request;
        let resets = matches!(function, TaskRequest::LOGICAL_UNIT_RESET | TaskRequest::TARGET_WARM_RESET);
        let clears = resets || matches!(function, TaskRequest::ABORT_TASK_SET | TaskRequest::CLEAR_TASK_SET);
        let response = match function {
            TaskRequest::TASK_REASSIGN => TaskResponse::NO_REASSIGNMENT,
            _ if !clears && function != TaskRequest::ABORT_TASK => TaskResponse::NOT_SUPPORTED,
            _ if lun != LUN && function != TaskRequest::TARGET_WARM_RESET => TaskResponse::NO_SUCH_UNIT,
            _ if self.managing.get() >= IMMEDIATE_MAX => TaskResponse::REJECTED,
            _ if clears || self.tasks.remove(referenced_tag) => {
                if clears {
                    self.tasks.abort_all();
                }
                self.managing.update(|count| count + 1);
                return Step::Run { request: Request::Management { unit, task_tag, resets }, reply_bytes: 0 };
            }
            // A command that was never sent counts as received, and aborted.
            _ if is_before(ref_cmd_sn, cmd_sn) && self.link.admit(false, ref_cmd_sn) => TaskResponse::COMPLETE,
            // An earlier request may have aborted it, and still wait for that to be certain.
            _ if self.managing.get() > 0 => TaskResponse::REJECTED,
            _ => TaskResponse::NO_SUCH_TASK,
        };
        self.link.send(TaskResponse { response, task_tag, numbers: self.numbers(true) }, &[]);
        Step::Done
    }

    pub async fn manage(&self, unit: &Unit, task_tag: u32, resets: bool) -> Result<(), Closed> {
        unit.settle().await.map_err(Closed::because)?;
        if resets {
            unit.reset().await.map_err(Closed::because)?;
        }
        self.managing.update(|count| count - 1);
        self.link.send(TaskResponse { response: TaskResponse::COMPLETE, task_tag, numbers: self.numbers(true) }, &[]);
        Ok(())
    }
}

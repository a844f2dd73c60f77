//! The basic header of every PDU. Each is declared once, as its fields' offsets and bit masks, for both directions.

pub const HEADER_BYTES: usize = 48;
/// The task tag or transfer tag that names nothing.
pub const NO_TAG: u32 = u32::MAX;

const OPCODE_MASK: u8 = 0x3f;

trait Field {
    /// The mask applies to fields within one byte.
    fn get(bytes: &[u8], mask: u8) -> Self;
    fn put(self, bytes: &mut [u8], mask: u8);
}

impl Field for u8 {
    fn get(bytes: &[u8], mask: u8) -> Self {
        (bytes[0] & mask) >> mask.trailing_zeros()
    }

    fn put(self, bytes: &mut [u8], mask: u8) {
        bytes[0] |= (self << mask.trailing_zeros()) & mask;
    }
}

impl<const N: usize> Field for [u8; N] {
    fn get(bytes: &[u8], _: u8) -> Self {
        *bytes.first_chunk().expect("a field lies inside its header")
    }

    fn put(self, bytes: &mut [u8], _: u8) {
        bytes[..N].copy_from_slice(&self);
    }
}

macro_rules! converted_fields {
    ($($type:ty: $from:expr, $to:expr;)*) => {$(
        impl Field for $type {
            fn get(bytes: &[u8], mask: u8) -> Self {
                $from(Field::get(bytes, mask))
            }

            fn put(self, bytes: &mut [u8], mask: u8) {
                $to(self).put(bytes, mask);
            }
        }
    )*};
}

converted_fields! {
    bool: |bit: u8| bit != 0, u8::from;
    u16: u16::from_be_bytes, u16::to_be_bytes;
    u32: u32::from_be_bytes, u32::to_be_bytes;
    u64: u64::from_be_bytes, u64::to_be_bytes;
}

/// The sequence numbers in every PDU of a target.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Numbers {
    pub stat_sn: u32,
    pub exp_cmd_sn: u32,
    pub max_cmd_sn: u32,
}

impl Field for Numbers {
    fn get(bytes: &[u8], mask: u8) -> Self {
        let [stat_sn, exp_cmd_sn, max_cmd_sn] = [0, 4, 8].map(|at| u32::get(&bytes[at..], mask));
        Self { stat_sn, exp_cmd_sn, max_cmd_sn }
    }

    fn put(self, bytes: &mut [u8], mask: u8) {
        for (at, number) in [(0, self.stat_sn), (4, self.exp_cmd_sn), (8, self.max_cmd_sn)] {
            number.put(&mut bytes[at..], mask);
        }
    }
}

/// After `|` stand the bits that are always set in the second byte.
macro_rules! headers {
    ($($(#[$about:meta])* $name:ident = $opcode:literal $(| $fixed:literal)? {
        $($(#[$note:meta])* $field:ident: $type:ty = $at:literal $(& $mask:literal)?,)*
    })*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Header {
            $($name($name),)*
        }

        $(
            $(#[$about])*
            #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
            pub struct $name {
                $($(#[$note])* pub $field: $type,)*
            }

            impl From<$name> for Header {
                fn from(header: $name) -> Self {
                    Self::$name(header)
                }
            }
        )*

        impl Header {
            /// `None` for an opcode that is not known.
            pub fn decode(bytes: &[u8; HEADER_BYTES]) -> Option<Self> {
                match bytes[0] & OPCODE_MASK {
                    $($opcode => Some(Self::$name($name {
                        $($field: Field::get(&bytes[$at..], u8::MAX $(& $mask)?),)*
                    })),)*
                    _ => None,
                }
            }

            /// `data_bytes` is the length of the data segment without its padding, and less than 16 MiB.
            pub fn encode(&self, data_bytes: usize) -> [u8; HEADER_BYTES] {
                let mut bytes = [0; HEADER_BYTES];
                match self {
                    $(Self::$name(header) => {
                        bytes[0] = $opcode;
                        $(bytes[1] = $fixed;)?
                        $(header.$field.put(&mut bytes[$at..], u8::MAX $(& $mask)?);)*
                    })*
                }
                bytes[5..8].copy_from_slice(&(data_bytes as u32).to_be_bytes()[1..]);
                bytes
            }
        }
    };
}

headers! {
    /// A ping if it has a task tag, and the answer to one if it has a transfer tag.
    NopOut = 0x00 | 0x80 {
        is_immediate: bool = 0 & 0x40,
        lun: u64 = 8,
        task_tag: u32 = 16,
        transfer_tag: u32 = 20,
        cmd_sn: u32 = 24,
        exp_stat_sn: u32 = 28,
    }
    /// Its data is the start of what it writes.
    Command = 0x01 {
        is_immediate: bool = 0 & 0x40,
        /// No unsolicited data follows.
        is_final: bool = 1 & 0x80,
        reads: bool = 1 & 0x40,
        writes: bool = 1 & 0x20,
        attribute: u8 = 1 & 0x07,
        lun: u64 = 8,
        task_tag: u32 = 16,
        expected_bytes: u32 = 20,
        cmd_sn: u32 = 24,
        exp_stat_sn: u32 = 28,
        cdb: [u8; 16] = 32,
    }
    TaskRequest = 0x02 | 0x80 {
        is_immediate: bool = 0 & 0x40,
        function: u8 = 1 & 0x7f,
        lun: u64 = 8,
        task_tag: u32 = 16,
        referenced_tag: u32 = 20,
        cmd_sn: u32 = 24,
        exp_stat_sn: u32 = 28,
        ref_cmd_sn: u32 = 32,
    }
    LoginRequest = 0x03 {
        /// Always.
        is_immediate: bool = 0 & 0x40,
        transits: bool = 1 & 0x80,
        continues: bool = 1 & 0x40,
        stage: u8 = 1 & 0x0c,
        next_stage: u8 = 1 & 0x03,
        version_min: u8 = 3,
        isid: [u8; 6] = 8,
        tsih: u16 = 14,
        task_tag: u32 = 16,
        connection: u16 = 20,
        cmd_sn: u32 = 24,
        exp_stat_sn: u32 = 28,
    }
    TextRequest = 0x04 {
        is_immediate: bool = 0 & 0x40,
        is_final: bool = 1 & 0x80,
        continues: bool = 1 & 0x40,
        lun: u64 = 8,
        task_tag: u32 = 16,
        transfer_tag: u32 = 20,
        cmd_sn: u32 = 24,
        exp_stat_sn: u32 = 28,
    }
    DataOut = 0x05 {
        is_final: bool = 1 & 0x80,
        lun: u64 = 8,
        task_tag: u32 = 16,
        transfer_tag: u32 = 20,
        exp_stat_sn: u32 = 28,
        data_sn: u32 = 36,
        offset: u32 = 40,
    }
    LogoutRequest = 0x06 | 0x80 {
        is_immediate: bool = 0 & 0x40,
        reason: u8 = 1 & 0x7f,
        task_tag: u32 = 16,
        connection: u16 = 20,
        cmd_sn: u32 = 24,
        exp_stat_sn: u32 = 28,
    }
    NopIn = 0x20 | 0x80 {
        lun: u64 = 8,
        task_tag: u32 = 16,
        transfer_tag: u32 = 20,
        numbers: Numbers = 24,
    }
    /// Its data is the length of the sense data in two bytes, and then that.
    Response = 0x21 | 0x80 {
        is_overflow: bool = 1 & 0x04,
        is_underflow: bool = 1 & 0x02,
        /// Zero if the command has a status.
        response: u8 = 2,
        status: u8 = 3,
        task_tag: u32 = 16,
        numbers: Numbers = 24,
        exp_data_sn: u32 = 36,
        residual_bytes: u32 = 44,
    }
    TaskResponse = 0x22 | 0x80 {
        response: u8 = 2,
        task_tag: u32 = 16,
        numbers: Numbers = 24,
    }
    LoginResponse = 0x23 {
        transits: bool = 1 & 0x80,
        continues: bool = 1 & 0x40,
        stage: u8 = 1 & 0x0c,
        next_stage: u8 = 1 & 0x03,
        isid: [u8; 6] = 8,
        tsih: u16 = 14,
        task_tag: u32 = 16,
        numbers: Numbers = 24,
        /// The class and the detail. Zero is success.
        status: u16 = 36,
    }
    TextResponse = 0x24 {
        is_final: bool = 1 & 0x80,
        continues: bool = 1 & 0x40,
        lun: u64 = 8,
        task_tag: u32 = 16,
        transfer_tag: u32 = 20,
        numbers: Numbers = 24,
    }
    /// The last one of a command that succeeds has the status, and no response follows.
    DataIn = 0x25 {
        is_final: bool = 1 & 0x80,
        is_overflow: bool = 1 & 0x04,
        is_underflow: bool = 1 & 0x02,
        has_status: bool = 1 & 0x01,
        status: u8 = 3,
        task_tag: u32 = 16,
        transfer_tag: u32 = 20,
        numbers: Numbers = 24,
        data_sn: u32 = 36,
        offset: u32 = 40,
        residual_bytes: u32 = 44,
    }
    LogoutResponse = 0x26 | 0x80 {
        response: u8 = 2,
        task_tag: u32 = 16,
        numbers: Numbers = 24,
    }
    /// R2T.
    ReadyToTransfer = 0x31 | 0x80 {
        lun: u64 = 8,
        task_tag: u32 = 16,
        transfer_tag: u32 = 20,
        numbers: Numbers = 24,
        r2t_sn: u32 = 36,
        offset: u32 = 40,
        bytes: u32 = 44,
    }
    /// Its data is the header that is rejected.
    Reject = 0x3f | 0x80 {
        reason: u8 = 2,
        task_tag: u32 = 16,
        numbers: Numbers = 24,
    }
}

impl Command {
    pub const SIMPLE: u8 = 1;
    pub const ORDERED: u8 = 2;
    pub const HEAD_OF_QUEUE: u8 = 3;
}

impl Response {
    pub const GOOD: u8 = 0x00;
    pub const CHECK_CONDITION: u8 = 0x02;
    pub const RESERVATION_CONFLICT: u8 = 0x18;
    pub const TASK_SET_FULL: u8 = 0x28;
}

impl TaskRequest {
    pub const ABORT_TASK: u8 = 1;
    pub const ABORT_TASK_SET: u8 = 2;
    pub const CLEAR_TASK_SET: u8 = 4;
    pub const LOGICAL_UNIT_RESET: u8 = 5;
    pub const TARGET_WARM_RESET: u8 = 6;
    pub const TASK_REASSIGN: u8 = 8;
}

impl TaskResponse {
    pub const COMPLETE: u8 = 0;
    pub const NO_SUCH_TASK: u8 = 1;
    pub const NO_SUCH_UNIT: u8 = 2;
    pub const NO_REASSIGNMENT: u8 = 4;
    pub const NOT_SUPPORTED: u8 = 5;
    pub const REJECTED: u8 = 255;
}

impl LoginRequest {
    pub const SECURITY: u8 = 0;
    pub const OPERATIONAL: u8 = 1;
    pub const FULL_FEATURE: u8 = 3;
}

impl LoginResponse {
    pub const INITIATOR_ERROR: u16 = 0x0200;
    pub const AUTHENTICATION_FAILURE: u16 = 0x0201;
    pub const AUTHORIZATION_FAILURE: u16 = 0x0202;
    pub const NOT_FOUND: u16 = 0x0203;
    pub const UNSUPPORTED_VERSION: u16 = 0x0205;
    pub const MISSING_PARAMETER: u16 = 0x0207;
    pub const UNSUPPORTED_SESSION_TYPE: u16 = 0x0209;
    pub const NO_SUCH_SESSION: u16 = 0x020a;
    pub const INVALID_DURING_LOGIN: u16 = 0x020b;
    pub const UNAVAILABLE: u16 = 0x0301;
    pub const OUT_OF_RESOURCES: u16 = 0x0302;
}

impl LogoutRequest {
    pub const CLOSE_SESSION: u8 = 0;
    pub const CLOSE_CONNECTION: u8 = 1;
}

impl LogoutResponse {
    pub const CLOSED: u8 = 0;
    pub const NO_SUCH_CONNECTION: u8 = 1;
    pub const NO_RECOVERY: u8 = 2;
}

impl Reject {
    pub const DATA_DIGEST: u8 = 2;
    pub const PROTOCOL_ERROR: u8 = 4;
    pub const NOT_SUPPORTED: u8 = 5;
    pub const TOO_MANY_IMMEDIATE: u8 = 6;
    pub const INVALID_FIELD: u8 = 9;
}

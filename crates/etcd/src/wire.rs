//! The messages and fields of etcd's `rpc.proto` and `kv.proto` that are used, under the same names.
//!
//! On the wire, a member of a `oneof` is an optional field, and an `int64` is the `uint64` with the same bits.

use prost::Message;

/// A request, with its method and what answers it.
pub trait Call: Message + Clone + 'static {
    const PATH: &'static str;
    type Response: Message + Default + 'static;
}

macro_rules! calls {
    ($($path:literal: $request:ty => $response:ty,)*) => {$(
        impl Call for $request {
            const PATH: &'static str = concat!("/etcdserverpb.", $path);
            type Response = $response;
        }
    )*};
}

calls! {
    "KV/Range": RangeRequest => RangeResponse,
    "KV/Txn": TxnRequest => TxnResponse,
    "KV/Compact": CompactionRequest => (),
    "Watch/Watch": WatchRequest => WatchResponse,
    "Lease/LeaseGrant": LeaseGrantRequest => LeaseResponse,
    "Lease/LeaseKeepAlive": LeaseKeepAliveRequest => LeaseResponse,
    "Lease/LeaseRevoke": LeaseRevokeRequest => (),
    "Maintenance/Status": StatusRequest => StatusResponse,
    "Auth/Authenticate": AuthenticateRequest => AuthenticateResponse,
}

macro_rules! messages {
    ($($name:ident { $($tag:tt $field:ident: $type:ty [$($encoding:tt)*],)* })*) => {$(
        #[derive(Clone, Message)]
        pub struct $name {
            $(#[prost($($encoding)*, tag = $tag)] pub $field: $type,)*
        }
    )*};
}

messages! {
    ResponseHeader {
        1 cluster_id: u64 [uint64],
        3 revision: u64 [uint64],
        4 raft_term: u64 [uint64],
    }
    KeyValue {
        1 key: Vec<u8> [bytes = "vec"],
        3 mod_revision: u64 [uint64],
        5 value: Vec<u8> [bytes = "vec"],
    }
    RangeRequest {
        1 key: Vec<u8> [bytes = "vec"],
        2 range_end: Vec<u8> [bytes = "vec"],
        3 limit: u64 [uint64],
        4 revision: u64 [uint64],
    }
    RangeResponse {
        1 header: ResponseHeader [message, required],
        2 kvs: Vec<KeyValue> [message, repeated],
        3 more: bool [bool],
        4 count: u64 [uint64],
    }
    // Its other fields default to comparing for equality.
    Compare {
        2 target: i32 [int32],
        3 key: Vec<u8> [bytes = "vec"],
        6 mod_revision: Option<u64> [uint64, optional],
    }
    PutRequest {
        1 key: Vec<u8> [bytes = "vec"],
        2 value: Vec<u8> [bytes = "vec"],
        3 lease: u64 [uint64],
    }
    DeleteRangeRequest {
        1 key: Vec<u8> [bytes = "vec"],
    }
    DeleteRangeResponse {
        2 deleted: u64 [uint64],
    }
    RequestOp {
        2 request_put: Option<PutRequest> [message, optional],
        3 request_delete_range: Option<DeleteRangeRequest> [message, optional],
    }
    ResponseOp {
        3 response_delete_range: Option<DeleteRangeResponse> [message, optional],
    }
    TxnRequest {
        1 compare: Vec<Compare> [message, repeated],
        2 success: Vec<RequestOp> [message, repeated],
    }
    TxnResponse {
        1 header: ResponseHeader [message, required],
        2 succeeded: bool [bool],
        3 responses: Vec<ResponseOp> [message, repeated],
    }
    CompactionRequest {
        1 revision: u64 [uint64],
    }
    WatchRequest {
        1 create_request: WatchCreateRequest [message, required],
    }
    WatchCreateRequest {
        1 key: Vec<u8> [bytes = "vec"],
        2 range_end: Vec<u8> [bytes = "vec"],
        3 start_revision: u64 [uint64],
    }
    WatchResponse {
        4 canceled: bool [bool],
        5 compact_revision: u64 [uint64],
        6 cancel_reason: String [string],
        11 events: Vec<Event> [message, repeated],
    }
    Event {
        1 r#type: i32 [int32],
        2 kv: KeyValue [message, required],
    }
    LeaseGrantRequest {
        1 ttl: u64 [uint64],
    }
    LeaseKeepAliveRequest {
        1 id: u64 [uint64],
    }
    LeaseRevokeRequest {
        1 id: u64 [uint64],
    }
    // Both `LeaseGrantResponse` and `LeaseKeepAliveResponse`.
    LeaseResponse {
        1 header: ResponseHeader [message, required],
        2 id: u64 [uint64],
        3 ttl: i64 [int64],
    }
    StatusRequest {}
    StatusResponse {
        2 version: String [string],
    }
    AuthenticateRequest {
        1 name: String [string],
        2 password: String [string],
    }
    AuthenticateResponse {
        2 token: String [string],
    }
}

/// For [`Compare::target`].
pub const TARGET_MOD: i32 = 2;
/// For an [`Event`]'s type.
pub const EVENT_PUT: i32 = 0;

//! Macros that turn one declaration into a type, its encoder and its decoder.

/// Structures: the fields follow each other in the order given.
macro_rules! structs {
    ($($(#[$meta:meta])* $name:ident { $($(#[$field_meta:meta])* $field:ident: $type:ty),* $(,)? })*) => {$(
        $(#[$meta])*
        #[derive(Clone, Debug, PartialEq, Eq)]
        pub struct $name { $($(#[$field_meta])* pub $field: $type),* }

        impl $crate::wire::Xdr for $name {
            #[inline]
            fn encode(&self, _sink: &mut impl $crate::wire::Sink) {
                $($crate::wire::Xdr::encode(&self.$field, _sink);)*
            }

            #[inline]
            fn decode(_input: &mut $crate::wire::Decoder) -> Result<Self, $crate::wire::Malformed> {
                Ok(Self { $($field: _input.read()?),* })
            }
        }
    )*};
}

/// Enumerations and discriminated unions. An arm with a value names it: `Arm(value: Type) = 1`.
macro_rules! unions {
    ($($(#[$meta:meta])* $name:ident {
        $($(#[$arm_meta:meta])* $arm:ident $(($value:ident: $type:ty))? = $tag:literal),* $(,)?
    })*) => {$(
        $(#[$meta])*
        #[derive(Clone, Debug, PartialEq, Eq)]
        pub enum $name { $($(#[$arm_meta])* $arm $(($type))?),* }

        impl $crate::wire::Xdr for $name {
            #[inline]
            fn encode(&self, sink: &mut impl $crate::wire::Sink) {
                match self {
                    $(Self::$arm $(($value))? => {
                        <u32 as $crate::wire::Xdr>::encode(&$tag, sink);
                        $($crate::wire::Xdr::encode($value, sink);)?
                    })*
                }
            }

            #[inline]
            fn decode(input: &mut $crate::wire::Decoder) -> Result<Self, $crate::wire::Malformed> {
                match input.read::<u32>()? {
                    $($tag => Ok(Self::$arm $((input.read::<$type>()?))?),)*
                    _ => Err($crate::wire::Malformed),
                }
            }
        }
    )*};
}

/// Gives each structure of arguments its procedure number and the type of its reply.
macro_rules! procedures {
    ($program:expr, $version:expr; $($number:literal: $arguments:ty => $reply:ty,)*) => {$(
        impl $crate::wire::rpc::Procedure for $arguments {
            const PROGRAM: u32 = $program;
            const VERSION: u32 = $version;
            const NUMBER: u32 = $number;
            type Reply = $reply;
        }
    )*};
}

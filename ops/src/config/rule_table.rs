//! Declares an error type with each rule's name, class, message and reason side by side.

/// A row is `Variant { fields } => "name", Class, "message", "reason";`. A variant in brackets
/// holds the errors of another table.
macro_rules! rule_table {
    (
        $(#[$doc:meta])*
        $error:ident $([$wrapper:ident($inner:ty)])?;
        $($variant:ident $({ $($field:ident: $ty:ty),* })?
            => $name:literal, $class:ident, $message:tt, $reason:expr;)*
    ) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
        #[non_exhaustive]
        pub enum $error {
            $(
                #[doc = concat!("One of the rules of [`", stringify!($inner), "`].")]
                #[error(transparent)]
                $wrapper(#[from] $inner),
            )?
            $(
                #[doc = concat!("The rule `", $name, "`, which raises `", stringify!($class), "`:")]
                #[doc = concat!("```text\n", $message, "\n```")]
                #[error($message)]
                $variant $({$(
                    #[expect(missing_docs, reason = "the message explains the fields")]
                    $field: $ty
                ),*})?,
            )*
        }

        impl $crate::config::Rule for $error {
            fn class(&self) -> $crate::config::Class {
                match self {
                    $(Self::$wrapper(inner) => inner.class(),)?
                    $(Self::$variant { .. } => $crate::config::Class::$class,)*
                }
            }

            fn name(&self) -> &'static str {
                match self {
                    $(Self::$wrapper(inner) => inner.name(),)?
                    $(Self::$variant { .. } => $name,)*
                }
            }

            fn reason(&self) -> &'static str {
                match self {
                    $(Self::$wrapper(inner) => inner.reason(),)?
                    $(Self::$variant { .. } => $reason,)*
                }
            }
        }
    };
}

pub(super) use rule_table;

/// Returns the error unless the condition holds.
macro_rules! require {
    ($holds:expr, $error:expr) => {
        if !$holds {
            return Err($error.into());
        }
    };
}

pub(super) use require;

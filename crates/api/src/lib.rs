//! The admin API

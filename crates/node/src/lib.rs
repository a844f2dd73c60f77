//! One node: wiring and background jobs

//! The shipped engine in a seeded simulation

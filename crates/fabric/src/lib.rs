//! Replicated append-only extents

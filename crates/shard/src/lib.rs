//! Journal, index, caches and cleaner

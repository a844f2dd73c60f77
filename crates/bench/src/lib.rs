//! Load generation against any server

//! Topics and consumer groups.

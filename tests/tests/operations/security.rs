//! Secured clusters and static members.

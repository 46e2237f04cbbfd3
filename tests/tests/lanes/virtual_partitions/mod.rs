//! Fixed lanes, and their collapse.

mod collapse;
mod commands;
mod instances;
mod kafka;
mod leaving;
mod model;
mod partitioner;
mod spreading;

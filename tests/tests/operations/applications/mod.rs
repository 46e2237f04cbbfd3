//! Inside an application: layers, a producer of its own, tasks, and its own settings.

mod layers;
mod producer;
mod sections;
mod tasks;

use std::time::Duration;

const TOPIC: &str = "orders";
const SECOND: Duration = Duration::from_secs(1);

//! What is measured, and who takes part.

use crate::data::Data;
use crate::trial::{Contender, Handler};

pub(crate) struct Entrant {
    pub(crate) name: &'static str,
    pub(crate) contender: Contender,
    pub(crate) data: Data,
}

pub(crate) struct Workload {
    pub(crate) name: &'static str,
    pub(crate) handler: Handler,
    /// The others are compared with the first.
    pub(crate) entrants: Vec<Entrant>,
}

pub(crate) fn all() -> Vec<Workload> {
    vec![firehose("firehose-1", 1), firehose("firehose-32", 32), lanes()]
}

fn firehose(name: &'static str, partitions: i32) -> Workload {
    let data = Data { partitions, messages: 6_000_000, bytes: 100, keys: 0 };
    let entrants = [
        ("bare loop", Contender::Bare),
        ("batch handler", Contender::Batches),
        ("per-message handler", Contender::Each),
    ];
    Workload {
        name,
        handler: Handler::Nothing,
        entrants: entrants.map(|(name, contender)| Entrant { name, contender, data }).into(),
    }
}

/// Each lane gets about as many messages as the single one does, so all run for about as long.
fn lanes() -> Workload {
    let entrant = |(name, lanes): (&'static str, usize)| {
        let messages = 600 * lanes as u64;
        Entrant {
            name,
            contender: Contender::Lanes(lanes),
            data: Data { partitions: 1, messages, bytes: 100, keys: messages },
        }
    };
    let entrants = [("1 lane", 1), ("8 lanes", 8), ("64 lanes", 64)].map(entrant).into();
    Workload { name: "lanes", handler: Handler::Wait(10), entrants }
}

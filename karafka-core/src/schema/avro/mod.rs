//! Avro's binary encoding, through serde. Reading by another schema than the writer's is [resolution].
//!
//! The crates that exist either build a tree for each datum, or get decimals wrong and have no bound on a schema's cost.

mod decimal;
mod graph;
mod plan;
mod read;
mod resolution;
mod tree;
mod wire;
mod write;

use std::sync::Arc;

use parking_lot::RwLock;
use serde::Serialize;
use serde::de::DeserializeOwned;

use self::graph::Graph;
use self::resolution::Resolution;
use self::tree::Tree;
use super::definition::Sources;

pub(super) struct Avro {
    graph: Graph,
    /// To each of the program's own schemas that has read this one, by its number.
    resolutions: RwLock<Vec<(usize, Arc<Resolution>)>>,
}

impl Avro {
    pub(super) fn parse(sources: &Sources) -> Result<Self, String> {
        Ok(Self { graph: Graph::parse(sources)?, resolutions: RwLock::default() })
    }

    pub(super) fn name(&self) -> Option<&str> {
        self.graph[self.graph.root].kind.name().map(|name| name.full.as_str())
    }

    #[inline]
    pub(super) fn decode<T: DeserializeOwned>(&self, data: &[u8]) -> Result<T, String> {
        read::read(&self.graph, data)
    }

    pub(super) fn decode_as<T: DeserializeOwned>(
        &self,
        data: &[u8],
        number: usize,
        reader: &Self,
    ) -> Result<T, String> {
        let known = self.resolutions.read().iter().find(|(other, _)| *other == number).map(|(_, it)| Arc::clone(it));
        let resolution = known.unwrap_or_else(|| {
            let resolution = Arc::new(Resolution::between(&self.graph, &reader.graph));
            self.resolutions.write().push((number, Arc::clone(&resolution)));
            resolution
        });
        reader.decode(&resolution.apply(data)?)
    }

    pub(super) fn encode<T: Serialize + ?Sized>(&self, value: &T, out: &mut Vec<u8>) -> Result<(), String> {
        write::write_root(&self.graph, &Tree::of(value).map_err(|error| error.to_string())?, out)
    }
}

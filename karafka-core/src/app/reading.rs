//! An app's [`Reader`](crate::Reader), and the other clients that a replay of dead letters needs.

use super::producer::Access;
use super::{App, AppPlan};
use crate::kafka::properties::Properties;
use crate::kafka::reader::ReaderBuilder;

impl App {
    /// Starts a [`Reader`](crate::Reader) with the app's brokers, its consumers' properties and its
    /// token provider. It doesn't need the app to be started, and may outlive it.
    pub fn reader(&self) -> ReaderBuilder {
        ReaderBuilder::new(self.0.reader_properties(), self.0.builder.tokens.clone())
    }
}

impl AppPlan {
    /// What a consumer needs for the producer's cluster, which may not be the consumers'.
    pub(super) fn producer_cluster(&self) -> Access {
        let (producer, consumer) = (self.builder.producer_access(), self.reader_properties());
        if producer.0.brokers() == consumer.brokers() { (consumer, self.builder.tokens.clone()) } else { producer }
    }

    /// If only the routes name brokers, the first route's properties are added.
    fn reader_properties(&self) -> Properties {
        let shared = self.builder.shared_by_consumers();
        let first = self.builder.routes.first().filter(|_| !shared.has_brokers());
        first.into_iter().fold(shared, |shared, route| shared.and(&route.properties))
    }
}

#[cfg(feature = "http")]
impl App {
    pub(crate) fn backend(&self) -> std::sync::Arc<crate::kafka::producer_backend::KafkaProducerBackend> {
        self.0.own_backend()
    }

    pub(crate) fn shutdown_timeout(&self) -> std::time::Duration {
        self.0.builder.shutdown_timeout
    }

    pub(crate) fn dead_letter_reader(&self) -> ReaderBuilder {
        let (properties, tokens) = self.0.producer_cluster();
        ReaderBuilder::new(properties, tokens)
    }

    /// With the properties of one of its subscription groups.
    pub(crate) fn reader_of(&self, group: &crate::model::subscription::SubscriptionGroup) -> ReaderBuilder {
        let own = self.0.groups.iter().find(|plan| *plan.group == *group).and_then(|plan| plan.routes.first());
        let properties = own.map(|route| self.0.builder.shared_by_consumers().and(&route.properties));
        properties.map_or_else(|| self.reader(), |it| ReaderBuilder::new(it, self.0.builder.tokens.clone()))
    }

    #[cfg(feature = "cli")]
    pub(crate) fn fleet_topic(&self) -> Option<&crate::model::message::Topic> {
        self.0.builder.fleet_topic()
    }

    #[cfg(feature = "cli")]
    pub(crate) fn fleet_log(&self) -> (crate::fleet::log::FleetLog, crate::producer::Pending<()>) {
        self.0.fleet_log()
    }

    /// The one that was given, or else the one that the settings name.
    #[cfg(feature = "__schema-registry")]
    pub(crate) fn registry(&self) -> Result<Option<crate::schema::SchemaRegistry>, crate::model::error::BuildError> {
        let builder = &self.0.builder;
        #[cfg(feature = "settings")]
        if builder.registry.is_none() && builder.settings.value_of("schema_registry.url").is_some() {
            return crate::schema::SchemaRegistry::from_settings(builder.settings.clone()).build().map(Some);
        }
        Ok(builder.registry.clone())
    }

    pub(crate) fn logs(&self) -> std::sync::Arc<dyn crate::producer::Logs> {
        self.0.logs(tokio::runtime::Handle::current())
    }
}

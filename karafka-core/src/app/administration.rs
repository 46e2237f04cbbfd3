//! An app's [`Admin`] and its declared topics.

use std::collections::BTreeSet;

use super::{App, AppBuilder};
use crate::admin::{Admin, AdminError, TopicPlan, TopicSpec};
use crate::kafka::properties::Properties;

impl AppBuilder {
    /// Declares a topic's partitions, replication and configs, for [`App::plan_topics`](crate::App::plan_topics) and
    /// the command line's `topics`. Starting the app creates and changes nothing.
    pub fn declare_topic(mut self, topic: TopicSpec) -> Self {
        self.declared_topics.push(topic);
        self
    }
}

impl App {
    /// An [`Admin`] with the app's brokers, its consumers' properties and its token provider. It
    /// doesn't need the app to be started, and may outlive it.
    pub fn admin(&self) -> Admin {
        Admin::new(self.admin_properties(), self.0.builder.tokens.clone())
    }

    /// What [`declare_topic`](crate::AppBuilder::declare_topic) was given.
    pub fn declared_topics(&self) -> &[TopicSpec] {
        &self.0.builder.declared_topics
    }

    /// Compares the declared topics with the cluster, for [`Admin::migrate`]. The plan also names
    /// the routes' topics and dead letter topics that neither exist nor are declared.
    ///
    /// # Errors
    /// If the cluster refuses or doesn't answer, or a declared topic is used only on another cluster.
    pub async fn plan_topics(&self, admin: &Admin) -> Result<TopicPlan, AdminError> {
        // A route, or the producer, may use another cluster.
        let here = self.admin_properties();
        let is_here = |properties: &Properties| properties.brokers() == here.brokers();
        let (mut needed, mut elsewhere) = (BTreeSet::new(), BTreeSet::new());
        for plan in &self.0.groups {
            let side_topics = plan.routes.iter().flat_map(|route| route.side_topics().cloned());
            if is_here(&plan.properties) { &mut needed } else { &mut elsewhere }
                .extend(plan.group.topics().iter().cloned());
            if is_here(&self.0.producer_properties) { &mut needed } else { &mut elsewhere }.extend(side_topics);
        }
        let mut declared = self.declared_topics().iter().map(TopicSpec::name);
        if let Some(topic) = declared.find(|topic| elsewhere.contains(*topic) && !needed.contains(*topic)) {
            return Err(AdminError::Invalid(format!(
                "cannot plan topics: {topic} is declared, and its route or the producer uses other brokers than the \
                 app's; migrate it with an Admin for that cluster"
            )));
        }
        admin.plan_topics_with(self.declared_topics(), needed).await
    }

    /// Falls back to the first subscription group's properties if only the routes name brokers.
    fn admin_properties(&self) -> Properties {
        let shared = Admin::properties_from(&self.0.builder.shared_by_consumers());
        self.0.groups.first().filter(|_| !shared.has_brokers()).map_or(shared, |plan| plan.properties.clone())
    }
}

#[cfg(feature = "cli")]
impl App {
    /// An `Admin` with the properties of one of its subscription groups.
    pub(crate) fn admin_of(&self, group: &crate::model::subscription::SubscriptionGroup) -> Admin {
        let plan = self.0.groups.iter().find(|plan| *plan.group == *group);
        plan.map_or_else(|| self.admin(), |plan| Admin::new(plan.properties.clone(), self.0.builder.tokens.clone()))
    }

    pub(crate) fn admin_of_producer(&self) -> Admin {
        let (properties, tokens) = self.0.builder.producer_access();
        Admin::new(Admin::properties_from(&properties), tokens)
    }

    /// With the properties by which the app reads what its producer has written.
    pub(crate) fn admin_of_side_topics(&self) -> Admin {
        let (properties, tokens) = self.0.producer_cluster();
        Admin::new(Admin::properties_from(&properties), tokens)
    }

    /// All routes, with those of each subscription group next to each other.
    pub(crate) fn routes(
        &self,
    ) -> impl Iterator<Item = (&crate::model::subscription::SubscriptionGroup, &crate::routing::RouteSpec)> {
        self.0.groups.iter().flat_map(|plan| plan.routes.iter().map(|route| (&*plan.group, &**route)))
    }
}

//! Choosing some of the app's routes by name.

use clap::Args;

use super::error::CliError;
use crate::admin::Admin;
use crate::app::App;
use crate::model::message::Topic;
use crate::model::subscription::SubscriptionGroup;
use crate::model::suggest::closest;
use crate::routing::RouteSpec;

/// The most names that an error lists.
const MAX_LISTED: usize = 12;
const NO_ROUTE: &str = "these options leave no route; `info` lists the routes";

pub(super) type GroupedRoute<'a> = (&'a SubscriptionGroup, &'a RouteSpec);
type NameOf<'a> = fn(GroupedRoute<'a>) -> &'a str;

// A route is chosen if it passes every option that is given.
#[derive(Args, Default, PartialEq)]
#[command(next_help_heading = "Choosing routes (each takes names separated by commas, and may be repeated)")]
pub(super) struct Selection {
    /// Only the routes of these topics; one with a pattern goes by its name
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    topic: Vec<String>,
    /// Only those in these consumer groups
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    consumer_group: Vec<String>,
    /// Only those in these subscription groups
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    subscription_group: Vec<String>,
    /// Not the routes of these topics
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    exclude_topic: Vec<String>,
    /// Not those in these consumer groups
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    exclude_consumer_group: Vec<String>,
    /// Not those in these subscription groups
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    exclude_subscription_group: Vec<String>,
}

impl Selection {
    /// The routes of these topics, which must all be in one consumer group unless that is named.
    /// A route with a pattern is chosen by its name, or by one of its topics.
    pub(super) fn in_one_group<'a>(
        app: &'a App,
        topics: &[String],
        group: Option<&str>,
    ) -> Result<(&'a str, Vec<GroupedRoute<'a>>), CliError> {
        let consumer_group = group.into_iter().map(str::to_owned).collect();
        let matches_name =
            |route: &RouteSpec, name: &str| route.topic == name.trim() || route.takes_topic(&name.trim().into());
        // `pick` rejects unknown names, so leave out the topics that only a pattern matches.
        let is_matched = |name: &&String| app.routes().any(|(_, route)| matches_name(route, name));
        Self { topic: topics.iter().filter(|name| !is_matched(name)).cloned().collect(), ..Self::default() }
            .pick(app)?;
        let mut routes = Self { consumer_group, ..Self::default() }.pick(app)?;
        routes.retain(|(_, route)| topics.iter().any(|name| matches_name(route, name)));
        if routes.is_empty() {
            return Err(CliError::usage(NO_ROUTE));
        }
        let groups = distinct(routes.iter().map(|(group, _)| group.consumer_group()));
        let [group] = groups[..] else {
            let groups = groups.join(", ");
            return Err(CliError::usage(format_args!(
                "several groups consume those topics: {groups}; pick one with --consumer-group"
            )));
        };
        match topics.iter().find(|topic| !routes.iter().any(|(_, route)| matches_name(route, topic))) {
            Some(topic) => Err(CliError::usage(format_args!("group {group:?} has no route for topic {topic:?}"))),
            None => Ok((group, routes)),
        }
    }

    /// The selected routes, of which there is at least one. An unknown name is an error, since it is probably a typo.
    pub(super) fn pick<'a>(&self, app: &'a App) -> Result<Vec<GroupedRoute<'a>>, CliError> {
        let kinds: [(_, _, _, NameOf<'a>); 3] = [
            ("topic", &self.topic, &self.exclude_topic, |(_, route)| route.topic.as_str()),
            ("consumer group", &self.consumer_group, &self.exclude_consumer_group, |(group, _)| group.consumer_group()),
            ("subscription group", &self.subscription_group, &self.exclude_subscription_group, |(it, _)| it.name()),
        ];
        let mut routes: Vec<_> = app.routes().collect();
        for (kind, included, excluded, name_of) in kinds {
            let known = distinct(app.routes().map(name_of));
            if let Some(name) = included.iter().chain(excluded).find(|name| !known.contains(&name.trim())) {
                let matcher = app.routes().find(|(_, route)| kind == "topic" && route.takes_topic(&name.trim().into()));
                let Some((_, RouteSpec { topic, .. })) = matcher else { return Err(unknown(kind, name, &known)) };
                let why =
                    format!("{name:?} is matched by the route {topic:?}, which is chosen as a whole, by that name");
                return Err(CliError::usage(why));
            }
            let lists = |names: &[String], route| names.iter().any(|name| name.trim() == name_of(route));
            routes.retain(|route| (included.is_empty() || lists(included, *route)) && !lists(excluded, *route));
        }
        if routes.is_empty() {
            return Err(CliError::usage(NO_ROUTE));
        }
        Ok(routes)
    }
}

/// Splits what [`Selection::pick`] gives into its subscription groups.
pub(super) fn by_subscription_group<'r, 'a>(
    routes: &'r [GroupedRoute<'a>],
) -> Vec<(&'a SubscriptionGroup, &'r [GroupedRoute<'a>])> {
    routes.chunk_by(|one, next| one.0 == next.0).map(|routes| (routes[0].0, routes)).collect()
}

/// Each route with its topic, or with each topic that its pattern matches now.
pub(super) async fn topics_of<'a>(
    routes: &[GroupedRoute<'a>],
    admin: &Admin,
) -> Result<Vec<(&'a RouteSpec, Topic)>, CliError> {
    let has_pattern = routes.iter().any(|(_, route)| route.kind.pattern().is_some());
    let (existing, mut topics) = (if has_pattern { admin.topics().await? } else { Vec::new() }, Vec::new());
    for &(_, route) in routes {
        let candidates = if route.kind.pattern().is_some() { &existing } else { std::slice::from_ref(&route.topic) };
        topics.extend(candidates.iter().filter(|topic| route.takes_topic(topic)).map(|topic| (route, topic.clone())));
    }
    Ok(topics)
}

fn distinct<'a>(names: impl Iterator<Item = &'a str>) -> Vec<&'a str> {
    names.collect::<std::collections::BTreeSet<_>>().into_iter().collect()
}

fn unknown(kind: &str, name: &str, known: &[&str]) -> CliError {
    let hint = match closest(name, known) {
        Some(near) => format!("did you mean {near:?}?"),
        None if known.len() > MAX_LISTED => "`info` lists the routes".into(),
        None => format!("the routes have {}", known.join(", ")),
    };
    CliError::usage(format_args!("no route has the {kind} {name:?}; {hint}"))
}

//! Keeps two replays of one route from running at once.
//!
//! A replay joins the group that holds its progress. The cooperative assignor never takes all of a
//! member's partitions for a newcomer, so one that is given them all is alone. The group takes
//! commits only from its members, and drops one that has died, so no lock is left behind.

use super::Sender;
use crate::cli::fault::Fault;
use crate::cli::session::Session;
use crate::message::TopicPartition;
use crate::reader::GroupClient;

/// Begins to join. A new group takes seconds to form, so all of a replay's routes do this before any waits.
pub(super) fn ask(session: &Session, sender: &Sender) -> Result<GroupClient, Fault> {
    Ok(super::reader(session).for_group(sender.progress_group(), Some(sender.queue.clone()))?)
}

/// `partitions` are all of the dead letter topic's.
pub(super) async fn wait(client: &GroupClient, sender: &Sender, partitions: &[TopicPartition]) -> Result<(), Fault> {
    let group = sender.progress_group();
    let joining = async {
        // If the group may not be used, this is refused at once, where joining would be tried again and again.
        client.committed(partitions).await?;
        client.first_assignment().await
    };
    let given = joining.await.map_err(|error| error.during(format_args!("cannot join group {group}")))?;
    if partitions.iter().all(|partition| given.contains(partition)) {
        return Ok(());
    }
    Err(Fault::failed(format_args!(
        "another replay of {} is running, as a member of group {group}; nothing was replayed, so try again when it has ended",
        sender.route.topic
    )))
}

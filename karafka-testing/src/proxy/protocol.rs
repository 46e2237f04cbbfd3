//! The little of Kafka's wire protocol that the proxy reads. A frame begins with its own size.

use std::io;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt};

/// A kind of request, by its name in Kafka's protocol. For [`Proxy::hold_responses_to`](crate::Proxy::hold_responses_to).
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum ApiKey {
    /// Writes records.
    Produce = 0,
    /// Reads records.
    Fetch = 1,
    /// Asks for a partition's start, its end, or the offset of a time.
    ListOffsets = 2,
    /// Asks for brokers, topics and leaders.
    Metadata = 3,
    /// Commits a group's offsets.
    OffsetCommit = 8,
    /// Reads a group's offsets.
    OffsetFetch = 9,
    /// Asks for the coordinator of a group or a transaction.
    FindCoordinator = 10,
    /// Joins a classic group.
    JoinGroup = 11,
    /// Keeps the session of a classic group's member alive.
    Heartbeat = 12,
    /// Leaves a classic group.
    LeaveGroup = 13,
    /// Gets a classic group's assignment.
    SyncGroup = 14,
    /// Gets a producer id, and fences older producers of the same transactional id.
    InitProducerId = 22,
    /// Asks where a leader epoch ends, to detect truncation.
    OffsetForLeaderEpoch = 23,
    /// Adds partitions to a transaction.
    AddPartitionsToTxn = 24,
    /// Adds a group to a transaction.
    AddOffsetsToTxn = 25,
    /// Commits or aborts a transaction.
    EndTxn = 26,
    /// Puts a group's offsets into a transaction.
    TxnOffsetCommit = 28,
    /// Asks for the cluster's id and brokers.
    DescribeCluster = 60,
    /// Joins, stays in or leaves a KIP-848 group, and gets its assignment.
    ConsumerGroupHeartbeat = 68,
}

const SIZE_BYTES: usize = 4;
/// From this version on, a fetch response can end with the addresses of new leaders (KIP-951).
const FETCH_WITH_ENDPOINTS: i16 = 16;
const FIRST_FLEXIBLE_FETCH: i16 = 12;
const LAST_FETCH_WITH_REPLICA_ID: i16 = 14;

pub(super) async fn read_frame(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<Vec<u8>> {
    let size = stream.read_u32().await?;
    let mut frame = size.to_be_bytes().to_vec();
    // The size is not trusted with an allocation of more than a usual fetch.
    frame.reserve(size.min(1 << 20) as usize);
    if stream.take(size.into()).read_to_end(&mut frame).await? < size as usize {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    Ok(frame)
}

/// The request fields that are needed to parse a response, which repeats only the correlation id.
#[derive(Clone, Copy)]
pub(super) struct RequestHeader {
    api_key: i16,
    version: i16,
    correlation_id: [u8; 4],
}

impl RequestHeader {
    pub(super) fn of(request: &[u8]) -> Option<Self> {
        let &[key_high, key_low, high, low, correlation_id @ ..] = request.get(SIZE_BYTES..)?.first_chunk::<8>()?;
        let (api_key, version) = (i16::from_be_bytes([key_high, key_low]), i16::from_be_bytes([high, low]));
        Some(Self { api_key, version, correlation_id })
    }

    pub(super) fn is(self, key: ApiKey) -> bool {
        self.api_key == key as i16
    }

    pub(super) fn is_answered_by(self, response: &[u8]) -> bool {
        response.get(SIZE_BYTES..).is_some_and(|rest| rest.starts_with(&self.correlation_id))
    }

    /// For how long the broker may hold this request, if it is a fetch.
    pub(super) fn fetch_wait_in(self, request: &[u8]) -> Option<Duration> {
        let mut fields = self.is(ApiKey::Fetch).then_some(Fields(request))?;
        fields.skip(SIZE_BYTES + 2 + 2 + 4)?; // The API key, version and correlation id.
        let client_id = i16::from_be_bytes(fields.take()?);
        fields.skip(client_id.try_into().unwrap_or(0))?;
        if self.version >= FIRST_FLEXIBLE_FETCH {
            fields.skip_tagged()?;
        }
        if self.version <= LAST_FETCH_WITH_REPLICA_ID {
            fields.skip(4)?;
        }
        Some(Duration::from_millis(u32::from_be_bytes(fields.take()?).into()))
    }

    /// The part of this request's response that can name brokers, and holds no records.
    pub(super) fn addresses_in(self, response: &mut [u8]) -> Option<&mut [u8]> {
        use ApiKey::{DescribeCluster, Fetch, FindCoordinator, Metadata, Produce};
        if self.is(Fetch) && self.version >= FETCH_WITH_ENDPOINTS {
            let start = response.len() - after_fetched_topics(response)?.len();
            return Some(&mut response[start..]);
        }
        [Metadata, FindCoordinator, DescribeCluster, Produce].into_iter().any(|key| self.is(key)).then_some(response)
    }
}

fn after_fetched_topics(response: &[u8]) -> Option<&[u8]> {
    let mut fields = Fields(response);
    fields.skip(SIZE_BYTES + 4)?; // The correlation id.
    fields.skip_tagged()?;
    fields.skip(4 + 2 + 4)?; // The throttle time, error code and session id.
    for _topic in 0..fields.compact_length()? {
        fields.skip(16)?; // The topic id.
        for _partition in 0..fields.compact_length()? {
            fields.skip(4 + 2 + 3 * 8)?; // The index, the error code and three offsets.
            for _aborted_transaction in 0..fields.compact_length()? {
                fields.skip(8 + 8)?;
                fields.skip_tagged()?;
            }
            fields.skip(4)?; // The preferred read replica.
            let records = fields.compact_length()?;
            fields.skip(records)?;
            fields.skip_tagged()?;
        }
        fields.skip_tagged()?;
    }
    Some(fields.0)
}

/// What is left of a frame in the flexible encoding.
struct Fields<'a>(&'a [u8]);

impl Fields<'_> {
    fn skip(&mut self, bytes: usize) -> Option<()> {
        self.0 = self.0.get(bytes..)?;
        Some(())
    }

    fn take<const N: usize>(&mut self) -> Option<[u8; N]> {
        let bytes = *self.0.first_chunk()?;
        self.skip(N).map(|()| bytes)
    }

    fn varint(&mut self) -> Option<usize> {
        let last = self.0.iter().take(5).position(|byte| byte & 0x80 == 0)?;
        let value = self.0[..=last].iter().rev().fold(0, |value, byte| value << 7 | usize::from(byte & 0x7f));
        self.skip(last + 1)?;
        Some(value)
    }

    /// Null counts as empty.
    fn compact_length(&mut self) -> Option<usize> {
        Some(self.varint()?.saturating_sub(1))
    }

    fn skip_tagged(&mut self) -> Option<()> {
        for _ in 0..self.varint()? {
            let (_tag, size) = (self.varint()?, self.varint()?);
            self.skip(size)?;
        }
        Some(())
    }
}

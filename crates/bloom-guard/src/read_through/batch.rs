//! Many keys that have passed the gate: one read of the cache, and one lookup for all that it lacks.

use std::sync::Arc;

use futures_util::future::join_all;
use tokio::{sync::oneshot, time::Instant};
use tracing::Instrument;

use super::{
    flights::Leader,
    lookup::{Answer, Answered, Lookup, Stages},
};
use crate::{
    RowKey,
    cache::{CacheKey, Claim, Confirmation, Lease, Seen, Slot, Value},
    limit::Share,
};

/// How many keys of a batch are loaded at once, where each needs a query of its own.
const SINGLE_LOADS: usize = 4;

pub(super) struct Wanted<'a, K> {
    pub key: &'a K,
    pub cache_key: CacheKey,
    pub share: Share,
}

/// What the cache can do for a key that it has no answer for.
enum Place {
    Free(Slot),
    Overdue(Lease),
    /// It is bypassed, or another replica is loading the key. One more key in a query costs less
    /// than waiting for that.
    None,
}

/// The keys whose flights this batch leads.
struct OwnFlights<K, V> {
    keys: Vec<K>,
    places: Vec<Place>,
    leaders: Vec<Leader<Answer<V>>>,
    share: Share,
}

/// Gives the answers in the order of `wanted`.
pub(super) async fn read<K, V>(
    stages: &Arc<Stages<K, V>>,
    wanted: &[Wanted<'_, K>],
    arrival: Instant,
) -> Vec<Answered<V>>
where
    K: RowKey,
    V: Value,
{
    let local = |one: &Wanted<K>| stages.read_local(one.key, &one.cache_key, arrival).map(Ok);
    let mut answers: Vec<Option<Answered<V>>> = wanted.iter().map(local).collect();
    // A key goes round again if its placeholder was outdated, or its flight began before the batch.
    for round in 0.. {
        let open: Vec<_> = (0..wanted.len()).filter(|&at| answers[at].is_none()).collect();
        if open.is_empty() {
            break;
        }
        let cache_keys: Vec<_> = open.iter().map(|&at| &wanted[at].cache_key).collect();
        let mut missing = Vec::new();
        for (at, seen) in open.into_iter().zip(stages.cache.read_many(&cache_keys).await) {
            let share = wanted[at].share;
            match seen {
                Seen::Value(value) => answers[at] = Some(Ok(Answer::cached(value, arrival))),
                Seen::Placeholder(slot) if stages.uses_placeholders() => {
                    match stages.cache.confirm(&slot, arrival).await {
                        Confirmation::Absent => {
                            answers[at] = Some(Ok(Answer::placeholder(arrival)))
                        }
                        Confirmation::Outdated if round == 0 => {}
                        _ => missing.push((at, Place::None, Share::Reduced)),
                    }
                }
                Seen::Placeholder(slot) | Seen::Miss(slot) => {
                    missing.push((at, Place::Free(slot), share));
                }
                Seen::Overdue(lease) => missing.push((at, Place::Overdue(lease), share)),
                Seen::Leased | Seen::Bypassed => missing.push((at, Place::None, share)),
            }
        }

        if !stages.has_query_for_many() {
            let missing: Vec<_> = missing.into_iter().map(|(at, _, share)| (at, share)).collect();
            for some in missing.chunks(SINGLE_LOADS) {
                let is_late = arrival.elapsed() > stages.controls.limit.deadline;
                let reads = some.iter().map(|&(at, share)| async move {
                    match is_late {
                        true => (at, Err(stages.timed_out())),
                        false => (at, stages.read(wanted[at].key, share).await),
                    }
                });
                join_all(reads)
                    .await
                    .into_iter()
                    .for_each(|(at, answer)| answers[at] = Some(answer));
            }
            continue;
        }
        let (mut led, mut followed) = (OwnFlights::new(), Vec::new());
        for (at, place, share) in missing {
            match stages.flights.enter(&wanted[at].cache_key.spelling) {
                Ok((result, Some(leader))) => {
                    led.push(wanted[at].key.clone(), place, leader, share);
                    followed.push((at, result, true));
                }
                Ok((result, None)) => followed.push((at, result, false)),
                Err(error) => answers[at] = Some(Err(error)),
            }
        }
        let mut own = led.start(stages).await.into_iter();
        for (at, result, is_led) in followed {
            let answer = match is_led.then(|| own.next()).flatten() {
                Some(answer) => answer,
                None => result.wait().await,
            };
            let is_too_old = answer.as_ref().is_ok_and(|answer| answer.as_of < arrival);
            answers[at] = (!is_too_old).then_some(answer);
        }
    }
    answers.into_iter().flatten().collect()
}

impl<K, V> OwnFlights<K, V>
where
    K: RowKey,
    V: Value,
{
    fn new() -> Self {
        Self { keys: Vec::new(), places: Vec::new(), leaders: Vec::new(), share: Share::Full }
    }

    fn push(&mut self, key: K, place: Place, leader: Leader<Answer<V>>, share: Share) {
        self.keys.push(key);
        self.places.push(place);
        self.leaders.push(leader);
        // Otherwise one real key would carry a flood past an open gate's limit.
        if share == Share::Reduced {
            self.share = share;
        }
    }

    /// Returns the answers as soon as they are loaded, or none if the lookup was shed. A task of
    /// its own stores them and ends the flights, also if the caller hangs up.
    async fn start(self, stages: &Arc<Stages<K, V>>) -> Vec<Answered<V>> {
        if self.keys.is_empty() {
            return Vec::new();
        }
        let (reply, answers) = oneshot::channel();
        tokio::spawn(self.run(stages.clone(), reply).in_current_span());
        answers.await.unwrap_or_default()
    }

    async fn run(self, stages: Arc<Stages<K, V>>, reply: oneshot::Sender<Vec<Answered<V>>>) {
        let answers = match Lookup::admit(&stages, self.share).await {
            Ok(lookup) => {
                let loaded = lookup.load(self.keys, claim(&stages, self.places).await).await;
                reply.send(loaded.answers()).ok();
                loaded.store().await
            }
            Err(error) => vec![Err(error); self.leaders.len()],
        };
        self.leaders.into_iter().zip(answers).for_each(|(leader, answer)| leader.finish(answer));
    }
}

async fn claim<K, V>(stages: &Stages<K, V>, places: Vec<Place>) -> Vec<Option<Lease>> {
    let (mut leases, mut free, mut slots) = (Vec::new(), Vec::new(), Vec::new());
    for (at, place) in places.into_iter().enumerate() {
        leases.push(None);
        match place {
            Place::Free(slot) => {
                free.push(at);
                slots.push(slot);
            }
            Place::Overdue(lease) => leases[at] = Some(lease),
            Place::None => {}
        }
    }
    for (at, claim) in free.into_iter().zip(stages.cache.claim(slots).await) {
        if let Claim::Granted(lease) = claim {
            leases[at] = Some(lease);
        }
    }
    leases
}

//! The planners' questions, which scan tables. Each has a thread of low priority, and only a few run at once.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use tokio::sync::{Semaphore, oneshot};

use super::round::Round;
use super::unanswered::Unanswered;
use crate::model::Day;
use crate::node::{Node, Setup};
use crate::query::binding::{Binding, Supply};
use crate::query::expression::{Expression, Terms};
use crate::query::reach::{Audience, Budget, MAX_OVERLAPPING, Reach};
use crate::query::sizes::{Sizes, sizes_within};
use crate::query::{Account, Holdings, ServedFeed};
use crate::settings::TokenHash;
use crate::store::OptOuts;
use crate::system::{cores, lower_priority};

/// Each count that runs holds a permit. Sampled counts have the first semaphore and exact ones the second, so that a
/// quick count never waits for a long one.
static PERMITS: LazyLock<[Semaphore; 2]> = LazyLock::new(|| [(); 2].map(|()| Semaphore::new(cores().div_ceil(2))));

pub struct Audiences {
    node: Arc<Node>,
}

/// What a count holds on to. It is one account's part of a view, so that others' replaced tables are free to go.
struct Pinned {
    holdings: Holdings,
    opt_outs: OptOuts,
    setup: Arc<Setup>,
    version: u64,
    today: Day,
}

/// The size of an audience.
pub struct AudienceSize {
    pub counts: Vec<Reach>,
    /// The expression's terms, if it has few enough for each [`Reach`] to have their overlaps.
    pub overlapping: Vec<String>,
    pub unavailable_segments: Vec<String>,
    pub unavailable_feeds: Vec<String>,
    /// Why a campaign with this target would be paused.
    pub paused: Option<String>,
    pub version: u64,
}

/// Every segment of an account's feeds.
pub struct Listing<T> {
    pub segments: Vec<T>,
    pub unavailable_feeds: Vec<String>,
    pub version: u64,
}

impl Audiences {
    pub fn new(node: Arc<Node>) -> Audiences {
        Audiences { node }
    }

    pub async fn reach(
        &self,
        token: Option<TokenHash>,
        account: String,
        expression: String,
        exact: bool,
    ) -> Result<AudienceSize, Unanswered> {
        self.scan(token, account, exact, move |pinned, budget| reach(pinned, &expression, budget)).await
    }

    /// `describe` is given each segment's feed and id, with the sizes in that feed.
    pub async fn list<T: Send + 'static>(
        &self,
        token: Option<TokenHash>,
        account: String,
        exact: bool,
        describe: fn(&ServedFeed, &str, &Sizes) -> T,
    ) -> Result<Listing<T>, Unanswered> {
        self.scan(token, account, exact, move |pinned, budget| list(pinned, describe, budget)).await
    }

    async fn scan<A: Send + 'static>(
        &self,
        token: Option<TokenHash>,
        account: String,
        exact: bool,
        work: impl FnOnce(&Pinned, Budget) -> Result<A, Unanswered> + Send + 'static,
    ) -> Result<A, Unanswered> {
        // Checked before the wait too, so that a refusal is quick.
        Round::new(&self.node.serving(), &self.node.clock, 0).account_in_full(token, &account)?;
        let permit = PERMITS[usize::from(exact)].acquire().await;
        let node = self.node.clone();
        let (sender, receiver) = oneshot::channel();
        // A thread cannot raise its priority again, so none is borrowed from the runtime's pool.
        let thread = std::thread::Builder::new().name("audience".into()).spawn(move || {
            lower_priority();
            let _permit = permit;
            let (started, yielded) = (Instant::now(), Cell::new(Duration::ZERO));
            let go_on = || {
                if exact {
                    give_way(started, &yielded);
                }
                !sender.is_closed()
            };
            let budget = Budget { go_on: &go_on, ..Budget::new(exact) };
            let answer = Pinned::new(&node, token, &account).and_then(|pinned| work(&pinned, budget));
            let _ = sender.send(answer);
        });
        thread.map_err(|error| Unanswered::NoThread(error.to_string()))?;
        receiver.await.map_err(|_| Unanswered::Uncounted)?
    }
}

impl Pinned {
    fn new(node: &Node, token: Option<TokenHash>, account: &str) -> Result<Pinned, Unanswered> {
        let serving = node.serving().clone();
        let round = Round::new(&serving, &node.clock, 0);
        let account = round.account_in_full(token, account)?;
        let holdings = account.holdings.for_counting(round.now);
        let opt_outs = account.opt_outs.clone();
        Ok(Pinned { holdings, opt_outs, setup: serving.setup.clone(), version: serving.version, today: round.today })
    }

    fn account(&self) -> Account<'_> {
        Account { holdings: &self.holdings, opt_outs: &self.opt_outs }
    }
}

fn reach(pinned: &Pinned, text: &str, budget: Budget) -> Result<AudienceSize, Unanswered> {
    let (account, settings, today) = (pinned.account(), &pinned.setup.config.settings, pinned.today);
    let mut terms = Terms::default();
    let expression = Expression::parse(text, &mut terms);
    let expression = expression.map_err(|error| Unanswered::Invalid(error.to_string()))?;
    if let Some(feed) = terms.feeds().iter().find(|feed| !settings.sees(&account.name, feed)) {
        return Err(Unanswered::Invalid(format!("{feed:?} is not a feed that the account sees")));
    }
    let tree = expression.tree();
    let supplies = Supply::of(&terms, &tree.negated().into_iter().collect(), Some(account), settings, today);
    let binding = Binding::to(&terms, &supplies);
    let counts =
        Audience { account, tree, terms: &terms, binding: &binding, today }.count(budget).ok_or(Unanswered::GivenUp)?;
    let has_overlaps = terms.all().len() <= MAX_OVERLAPPING;
    let overlapping = if has_overlaps { terms.all().map(|term| terms.name(term).into()).collect() } else { vec![] };
    Ok(AudienceSize {
        counts,
        overlapping,
        version: pinned.version,
        unavailable_segments: binding.all_unavailable(tree, &terms, today),
        unavailable_feeds: account.unavailable.clone(),
        paused: binding.why_lapsed(tree, &terms, today),
    })
}

fn list<T>(
    pinned: &Pinned,
    describe: fn(&ServedFeed, &str, &Sizes) -> T,
    budget: Budget,
) -> Result<Listing<T>, Unanswered> {
    let (mut segments, account) = (vec![], pinned.account());
    for feed in &account.feeds {
        let sizes = sizes_within(feed, account.opt_outs, pinned.today, budget).ok_or(Unanswered::GivenUp)?;
        let catalog = &feed.catalog;
        let ids: BTreeSet<_> =
            catalog.taxonomy.iter().map(|record| &*record.id).chain(catalog.ids.iter().map(|(_, id)| id)).collect();
        segments.extend(ids.into_iter().map(|id| describe(feed, id, &sizes)));
    }
    Ok(Listing { segments, version: pinned.version, unavailable_feeds: account.unavailable.clone() })
}

/// Low priority alone leaves a woken lookup waiting for the rest of this thread's time slice. At most three quarters
/// of the time is given away, so that a count on a saturated machine still ends.
fn give_way(started: Instant, yielded: &Cell<Duration>) {
    let now = Instant::now();
    if yielded.get() * 4 <= (now - started) * 3 {
        std::thread::yield_now();
        yielded.set(yielded.get() + now.elapsed());
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::access::Exposure;
    use crate::ingest::{Config, Loader};
    use crate::model::{Clock, Environment};
    use crate::store::{Policy, Store, Tuning};

    const OTHER: &str = "triton/Acme/2";

    fn commit(store: &Store, feed: &str, ttl_days: u16) {
        let mut draft = store.edit(feed, Policy { ttl_days, history_days: 1, order_matters: false });
        draft.put(&Default::default(), Default::default());
        draft.commit().unwrap();
    }

    fn node_of_two_accounts(data: &std::path::Path) -> Arc<Node> {
        let store = Store::open(data, Environment::default(), Clock::default(), Tuning::default()).unwrap();
        ["triton/Acme/1", OTHER].iter().for_each(|feed| commit(&store, feed, 35));
        let loader = Loader::new(Arc::new(store), vec![], Default::default());
        let setup = Setup::new(Config::default(), Exposure::default()).unwrap();
        let node = Node::new(loader, setup, None, Exposure::default());
        node.scan();
        node
    }

    #[tokio::test]
    async fn a_count_takes_one_of_the_permits_that_the_page_and_grpc_share() {
        let data = tempfile::tempdir().unwrap();
        let audiences = Audiences::new(node_of_two_accounts(data.path()));
        let left = audiences.scan(None, "1".into(), false, |_, _| Ok(PERMITS[0].available_permits())).await;
        assert_eq!(left, Ok(cores().div_ceil(2) - 1));
    }

    #[tokio::test]
    async fn a_count_lets_another_accounts_replaced_feed_go() {
        let data = tempfile::tempdir().unwrap();
        let node = node_of_two_accounts(data.path());
        let store = node.store().clone();
        let replace = move |_: &Pinned, _: Budget| {
            let old = Arc::downgrade(&store.view().feeds[OTHER]);
            commit(&store, OTHER, 2);
            Ok(old.strong_count())
        };
        let holders = Audiences::new(node).scan(None, "1".into(), true, replace).await.unwrap();
        assert_eq!(holders, 0);
    }
}

//! The planners' calls, which scan tables. Each has a thread of low priority, and only a few run at once.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::{Semaphore, oneshot};
use tonic::{Request, Response, Status};

use super::proto::audience_service_server::AudienceService;
use super::proto::*;
use super::requests::gone;
use crate::answer::Round;
use crate::model::Day;
use crate::node::{Node, Setup};
use crate::query::binding::{Binding, Supply};
use crate::query::expression::{Expression, Terms};
use crate::query::reach::{Audience, Budget};
use crate::query::sizes::{Sizes, sizes_within};
use crate::query::{Account, Holdings, ServedFeed};
use crate::settings::TokenHash;
use crate::store::OptOuts;
use crate::system::{cores, lower_priority};

pub struct Audiences {
    node: Arc<Node>,
    /// Turns for sampled counts and for exact ones, apart so that a quick count never waits for a long one.
    turns: [Arc<Semaphore>; 2],
}

/// What a count holds on to. It is one account's part of a view, so that others' replaced tables are free to go.
struct Scope {
    holdings: Holdings,
    opt_outs: OptOuts,
    setup: Arc<Setup>,
    version: u64,
    today: Day,
}

#[tonic::async_trait]
impl AudienceService for Audiences {
    async fn reach(&self, request: Request<ReachRequest>) -> Result<Response<ReachResponse>, Status> {
        let ReachRequest { account, exact, .. } = request.get_ref();
        self.scan(account.clone(), *exact, request, reach).await
    }

    async fn list_segments(
        &self,
        request: Request<ListSegmentsRequest>,
    ) -> Result<Response<ListSegmentsResponse>, Status> {
        let ListSegmentsRequest { account, exact } = request.get_ref();
        self.scan(account.clone(), *exact, request, list_segments).await
    }
}

impl Audiences {
    pub fn new(node: Arc<Node>) -> Audiences {
        Audiences { node, turns: [(); 2].map(|()| Arc::new(Semaphore::new(cores().div_ceil(2)))) }
    }

    async fn scan<Q: Send + 'static, A: Send + 'static>(
        &self,
        account: String,
        exact: bool,
        request: Request<Q>,
        work: fn(&Scope, Q, Budget) -> Result<A, Status>,
    ) -> Result<Response<A>, Status> {
        let token = request.extensions().get().copied();
        // Checked before the wait too, so that a refusal is quick.
        Round::new(&self.node.serving(), &self.node.clock, 0).account_in_full(token, &account)?;
        let turn = self.turns[usize::from(exact)].clone().acquire_owned().await;
        let (node, (sender, receiver)) = (self.node.clone(), oneshot::channel());
        // A thread cannot raise its priority again, so none is borrowed from the runtime's pool.
        let thread = std::thread::Builder::new().name("audience".into()).spawn(move || {
            lower_priority();
            let _turn = turn;
            let (started, yielded) = (Instant::now(), Cell::new(Duration::ZERO));
            let go_on = || {
                exact.then(|| give_way(started, &yielded));
                !sender.is_closed()
            };
            let budget = Budget { go_on: &go_on, ..Budget::new(exact) };
            let answer =
                Scope::new(&node, token, &account).and_then(|scope| work(&scope, request.into_inner(), budget));
            let _ = sender.send(answer);
        });
        thread.map_err(|error| Status::resource_exhausted(format!("cannot start a thread: {error}")))?;
        receiver.await.map_err(|_| Status::internal("the count failed"))?.map(Response::new)
    }
}

impl Scope {
    fn new(node: &Node, token: Option<TokenHash>, account: &str) -> Result<Scope, Status> {
        let serving = node.serving().clone();
        let round = Round::new(&serving, &node.clock, 0);
        let account = round.account_in_full(token, account)?;
        let (holdings, opt_outs) = (account.holdings.for_counting(round.now), account.opt_outs.clone());
        Ok(Scope { holdings, opt_outs, setup: serving.setup.clone(), version: serving.version, today: round.today })
    }

    fn account(&self) -> Account<'_> {
        Account { holdings: &self.holdings, opt_outs: &self.opt_outs }
    }
}

fn reach(scope: &Scope, request: ReachRequest, budget: Budget) -> Result<ReachResponse, Status> {
    let (mut terms, account, today) = (Terms::default(), scope.account(), scope.today);
    let expression = Expression::parse(&request.expression, &mut terms);
    let expression = expression.map_err(|error| Status::invalid_argument(error.to_string()))?;
    if let Some(feed) = terms.feeds().iter().find(|feed| !scope.setup.config.settings.sees(&account.name, feed)) {
        return Err(Status::invalid_argument(format!("{feed:?} is not a feed that the account sees")));
    }
    let (tree, settings) = (expression.tree(), &scope.setup.config.settings);
    let supplies = Supply::of(&terms, &tree.negated().into_iter().collect(), Some(account), settings, today);
    let binding = Binding::to(&terms, &supplies);
    let counts = Audience { account, tree, terms: &terms, binding: &binding, today }.count(budget).ok_or_else(gone)?;
    let counts = counts.into_iter().map(|reach| ReachCount {
        id_type: reach.id_type.into(),
        ids: reach.matching.count,
        low: reach.matching.low,
        high: reach.matching.high,
        known_ids: reach.known,
        sampled: reach.sampled,
    });
    Ok(ReachResponse {
        counts: counts.collect(),
        version: scope.version,
        unavailable_segments: binding.all_unavailable(tree, &terms, today),
        unavailable_feeds: account.unavailable.clone(),
        paused: binding.why_lapsed(tree, &terms, today).unwrap_or_default(),
    })
}

fn list_segments(scope: &Scope, _: ListSegmentsRequest, budget: Budget) -> Result<ListSegmentsResponse, Status> {
    let (mut segments, account) = (vec![], scope.account());
    for feed in &account.feeds {
        let sizes = sizes_within(feed, account.opt_outs, scope.today, budget).ok_or_else(gone)?;
        let catalog = &feed.catalog;
        let ids: BTreeSet<_> =
            catalog.taxonomy.iter().map(|record| &*record.id).chain(catalog.ids.iter().map(|(_, id)| id)).collect();
        segments.extend(ids.into_iter().map(|id| listed(feed, id, &sizes)));
    }
    Ok(ListSegmentsResponse { segments, version: scope.version, unavailable_feeds: account.unavailable.clone() })
}

fn listed(feed: &ServedFeed, id: &str, sizes: &Sizes) -> ListedSegment {
    let (record, number) = (feed.catalog.taxonomy.get(id), feed.catalog.ids.number(id));
    let size = number.map(|number| sizes.of(number)).unwrap_or_default();
    let status = match (feed.served.serves_id(id), record) {
        (true, _) => "active",
        (false, Some(_)) => "inactive",
        (false, None) => "unknown",
    };
    ListedSegment {
        feed: feed.name().into(),
        segment_id: id.into(),
        name: record.map(|record| record.name.clone()).unwrap_or_default(),
        cpm_micros: feed.pricing.cpm_micros(record),
        status: status.into(),
        ids: size.count,
        low: size.low,
        high: size.high,
        sampled: number.is_some() && sizes.is_sampled(),
    }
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

    #[tokio::test]
    async fn a_count_lets_another_accounts_replaced_feed_go() {
        const OTHER: &str = "triton/Acme/2";
        fn commit(store: &Store, feed: &str, ttl_days: u16) {
            let mut draft = store.edit(feed, Policy { ttl_days, history_days: 1, order_matters: false });
            draft.put(&Default::default(), Default::default());
            draft.commit().unwrap();
        }
        let data = tempfile::tempdir().unwrap();
        let store = Store::open(data.path(), Environment::default(), Clock::default(), Tuning::default()).unwrap();
        ["triton/Acme/1", OTHER].iter().for_each(|feed| commit(&store, feed, 35));
        let loader = Loader::new(Arc::new(store), vec![], Default::default());
        let setup = Setup::new(Config::default(), Exposure::default()).unwrap();
        let node = Node::new(loader, setup, None, Exposure::default());
        node.scan();

        let replace = |_: &Scope, store: Arc<Store>, _: Budget| {
            let old = Arc::downgrade(&store.view().feeds[OTHER]);
            commit(&store, OTHER, 2);
            Ok(old.strong_count())
        };
        let request = Request::new(node.store().clone());
        let holders = Audiences::new(node).scan("1".into(), true, request, replace).await.unwrap();
        assert_eq!(holders.into_inner(), 0);
    }
}

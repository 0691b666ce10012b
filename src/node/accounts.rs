//! The accounts that a replica serves, if `--accounts` names some.

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::query::campaigns::Book;
use crate::settings::Settings;
use crate::store::Scope;

/// With no names, it is every account.
#[derive(Clone, Default)]
pub struct Accounts(Arc<BTreeSet<String>>);

impl Accounts {
    pub fn new(names: impl IntoIterator<Item = String>) -> Accounts {
        Accounts(Arc::new(names.into_iter().collect()))
    }

    #[inline]
    pub fn has(&self, account: &str) -> bool {
        self.0.is_empty() || self.0.contains(account)
    }

    pub fn names(&self) -> impl Iterator<Item = &String> {
        self.0.iter()
    }

    /// The feeds that these accounts see under any of these settings, and their campaigns.
    pub fn scope(&self, settings: &[Arc<Settings>]) -> Scope {
        if self.0.is_empty() {
            return Scope::default();
        }
        let (accounts, settings) = (self.clone(), settings.to_vec());
        Scope::only(move |name| match Book::account_of(name) {
            Some(account) => accounts.has(account),
            None => settings.iter().flat_map(|settings| settings.viewers(name)).any(|account| accounts.has(account)),
        })
    }
}

//! Who may make which calls: bearer tokens, and what is open without one.

mod tls;

use std::net::IpAddr;

use http::uri::Authority;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use crate::settings::{Client, Settings, SettingsError, TokenHash};
pub use tls::read_tls;

/// How far the server can be reached, which settings cannot change.
#[derive(Clone, Copy, Debug, Default)]
pub struct Exposure {
    /// It listens on an address other than loopback.
    pub public: bool,
    /// A mesh guards it, so lookups need no token.
    pub allow_anonymous: bool,
}

#[derive(Default)]
pub struct Policy {
    clients: Vec<NamedClient>,
    exposure: Exposure,
}

/// A client, with the name that the settings give it.
struct NamedClient {
    name: String,
    client: Client,
}

/// What a call needs of its caller.
#[derive(Clone, Copy, Debug)]
pub enum Need<'a> {
    /// A lookup, before its account is known.
    AnyLookup,
    Lookup(&'a str),
    /// A call that needs `Account`, before its account is known.
    AnyAccount,
    /// An account's audiences: its segments' names, prices and reach. `--allow-anonymous` does not open these.
    Account(&'a str),
    /// A write, before its feed is known.
    AnyWrite,
    Write(&'a str),
    Admin,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Denied {
    #[error("the token is missing or wrong; send it as `authorization: Bearer TOKEN`")]
    Unauthenticated,
    #[error("the token is not good for this account")]
    OtherAccount,
    #[error("this needs an admin's token")]
    NotAdmin,
    #[error("the token is not good for writing this feed")]
    NotWriter,
    #[error("a call with an Origin header, as a web page's has, needs a token")]
    FromPage,
    #[error("with no clients set, calls are served only to localhost or a loopback address")]
    ForeignHost,
}

/// A caller, as the policy that gave this value knows it.
#[derive(Clone, Copy)]
pub struct Caller<'a> {
    policy: &'a Policy,
    /// The client whose token it gave, if any.
    known_as: Option<&'a NamedClient>,
}

impl Policy {
    pub fn new(settings: &Settings, exposure: Exposure) -> Result<Policy, SettingsError> {
        if exposure.public && !exposure.allow_anonymous && settings.clients.is_empty() {
            return Err(SettingsError(
                "segmentd will not listen on an address other than loopback without clients: make one with \
                 `segmentd token`, or add --allow-anonymous if a mesh guards the port"
                    .into(),
            ));
        }
        let clients =
            settings.clients.iter().map(|(name, client)| NamedClient { name: name.clone(), client: client.clone() });
        Ok(Policy { clients: clients.collect(), exposure })
    }

    /// Finds the client that has this token. It compares the token with every client's hashes, in a time that does not
    /// depend on where they differ.
    #[inline]
    pub fn identify(&self, token: Option<TokenHash>) -> Caller<'_> {
        let words =
            |hash: &TokenHash| -> [u128; 2] { std::array::from_fn(|i| u128::from_le_bytes(hash.0.as_chunks().0[i])) };
        let known_as = token.and_then(|token| {
            let has_token = |named: &&NamedClient| {
                let hashes = named.client.token_sha256.iter();
                hashes.fold(false, |has, known| has | bool::from(words(known).ct_eq(&words(&token))))
            };
            // Unlike `find`, this goes on past a match.
            self.clients.iter().filter(has_token).reduce(|first, _| first)
        });
        Caller { policy: self, known_as }
    }
}

impl<'a> Caller<'a> {
    /// Its name in the settings, or empty if it gave no known token.
    pub fn name(self) -> &'a str {
        self.known_as.map_or("", |named| &named.name)
    }

    /// Keeps web pages from using what is open without a token. A browser names the page's origin in every POST. A site
    /// that has pointed its own name at this machine also gives itself away by the `host` that it asks for.
    pub fn may_come_from(self, has_origin: bool, host: Option<&[u8]>) -> Result<(), Denied> {
        let is_for_this_machine = self.policy.clients.is_empty() && !self.policy.exposure.allow_anonymous;
        match self.known_as {
            None if has_origin => Err(Denied::FromPage),
            None if is_for_this_machine && host.is_some_and(|host| !is_loopback(host)) => Err(Denied::ForeignHost),
            _ => Ok(()),
        }
    }

    #[inline]
    pub fn may(self, need: Need) -> Result<(), Denied> {
        let Policy { clients, exposure } = self.policy;
        // With no clients, every call is open to this machine. But a mesh's sidecar brings others' calls to loopback,
        // so with --allow-anonymous only lookups are open.
        let is_open = match need {
            _ if !exposure.allow_anonymous => clients.is_empty(),
            Need::AnyLookup | Need::Lookup(_) => true,
            Need::AnyAccount | Need::Account(_) | Need::AnyWrite | Need::Write(_) | Need::Admin => false,
        };
        if is_open {
            return Ok(());
        }
        let client = &self.known_as.ok_or(Denied::Unauthenticated)?.client;
        let (is_allowed, denial) = match need {
            _ if client.admin => return Ok(()),
            Need::AnyLookup | Need::AnyAccount => return Ok(()),
            Need::Admin => return Err(Denied::NotAdmin),
            Need::AnyWrite => (!client.writes.is_empty(), Denied::NotWriter),
            Need::Write(feed) => (client.writes.iter().any(|pattern| pattern.matches(feed)), Denied::NotWriter),
            Need::Lookup(account) | Need::Account(account) => {
                (client.accounts.iter().any(|name| name == "*" || name == account), Denied::OtherAccount)
            }
        };
        if is_allowed { Ok(()) } else { Err(denial) }
    }
}

#[inline]
pub fn hash_token(token: &[u8]) -> TokenHash {
    TokenHash(Sha256::digest(token).into())
}

/// The hash of the token in an `authorization` header.
#[inline]
pub fn bearer(header: &[u8]) -> Option<TokenHash> {
    let (scheme, token) = header.split_at_checked("Bearer ".len())?;
    scheme.eq_ignore_ascii_case(b"Bearer ").then(|| hash_token(token.trim_ascii()))
}

/// Whether a `Host` header names this machine.
pub fn is_loopback(host: &[u8]) -> bool {
    Authority::try_from(host).is_ok_and(|authority| {
        let address = authority.host().trim_matches(['[', ']']).parse::<IpAddr>();
        authority.host().eq_ignore_ascii_case("localhost") || address.is_ok_and(|ip| ip.to_canonical().is_loopback())
    })
}

/// A new token with 192 random bits. It is short enough to hash in one block.
pub fn new_token() -> Result<String, getrandom::Error> {
    let mut bytes = [0; 24];
    getrandom::fill(&mut bytes)?;
    Ok(format!("sgd_{}", hex::encode(bytes)))
}

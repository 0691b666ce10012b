//! Every erase and unerase that the fleet has been sent, and what a server may therefore show.

use std::collections::BTreeSet;

use super::machine::MAX_LAG_S;

/// In the order in which the calls began. A call's number is also the subject of its entry in the audit.
#[derive(Default)]
pub struct Erased(Vec<Sent>);

struct Sent {
    listener: usize,
    is_erase: bool,
    /// When it was acknowledged, and how many calls had begun by then. A stalled call may have been made after those.
    acknowledged: Option<(i64, usize)>,
}

impl Erased {
    /// Returns the call's number.
    pub fn begin(&mut self, listener: usize, is_erase: bool) -> usize {
        self.0.push(Sent { listener, is_erase, acknowledged: None });
        self.0.len() - 1
    }

    pub fn acknowledge(&mut self, number: usize, unix_s: i64) {
        self.0[number].acknowledged = Some((unix_s, self.0.len()));
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    pub fn acknowledged(&self) -> BTreeSet<usize> {
        (0..self.0.len()).filter(|number| self.0[*number].acknowledged.is_some()).collect()
    }

    pub fn was_sent(&self, listener: usize, is_erase: bool) -> bool {
        self.0.iter().any(|sent| (sent.listener, sent.is_erase) == (listener, is_erase))
    }

    /// Whether a listener may be opted out, or not, on a server that has had all that was acknowledged before the call
    /// numbered `known` began.
    pub fn allows(&self, listener: usize, is_erased: bool, known: usize, now_unix_s: i64) -> bool {
        let own = || self.0.iter().enumerate().filter(|(_, sent)| sent.listener == listener);
        let is_had = |(unix_s, begun): (i64, usize)| begun <= known || now_unix_s > unix_s + MAX_LAG_S;
        let last_had = own().rfind(|(_, sent)| sent.acknowledged.is_some_and(is_had)).map(|(number, _)| number);
        let may_be_last = |(number, sent): &(usize, &Sent)| match sent.acknowledged {
            Some((_, begun)) => Some(begun) > last_had,
            // A loader adds back its own erases whenever it returns, but never its own unerases.
            None => sent.is_erase || Some(*number) > last_had,
        };
        (last_had.is_none() && !is_erased) || own().filter(may_be_last).any(|(_, sent)| sent.is_erase == is_erased)
    }
}

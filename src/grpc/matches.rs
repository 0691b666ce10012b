//! The Match call, from a request's bytes to its answer's.

use std::cell::RefCell;

use tonic::Status;

use super::answers::{Buffers, Call};
use super::wire::{write_nested, write_number, write_text};
use crate::query::campaigns::Scratch;
use crate::query::expression::TermNo;

thread_local! {
    static SCRATCH: RefCell<(Vec<TermNo>, Scratch)> = RefCell::default();
}

impl Call<'_> {
    pub fn match_campaigns(self, request: &[u8], buffers: &mut Buffers) -> Result<Vec<u8>, Status> {
        buffers.ids.clear();
        let (question, account) = self.listener(request, &mut buffers.ids)?;
        let mut out = Vec::with_capacity(4096);
        if let Some(matcher) = self.serving.campaigns.matcher(&account.name).map_err(Status::data_loss)? {
            account.prefetch(buffers.ids.iter());
            SCRATCH.with_borrow_mut(|(terms, scratch)| {
                let (set, mut known) = (matcher.set(), false);
                terms.clear();
                account.lookup(&buffers.ids, self.today, &mut buffers.scratch, |_, feed, numbers| {
                    known = true;
                    matcher.find_terms(feed.name(), numbers, terms);
                });
                self.count(account, &buffers.ids, known);
                matcher.matches_listener(&buffers.ids, terms, self.today, scratch, |found| {
                    write_nested(&mut out, 1, |out| {
                        write_text(out, 1, &set.campaigns()[found.campaign].id);
                        write_number(out, 2, found.cpm_micros);
                        found.used.iter().for_each(|term| write_text(out, 3, set.terms().name(*term)));
                    });
                });
            });
        }
        self.write_ending(question.ignored_ids, &account.unavailable, &mut out);
        Ok(out)
    }
}

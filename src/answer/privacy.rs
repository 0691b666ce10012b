//! Decides from a request's privacy signals whether its listener may be targeted. When in doubt, they may not.

use crate::formats::privacy::gpp::{self, NO_SECTION, OptOuts, TCF_CANADA, TCF_EU, US_PRIVACY};
use crate::formats::privacy::tcf::{self, Consent};
use crate::model::Restriction;

/// GPP's section for the first TCF, whose strings no longer give consent.
const OLD_TCF_EU: usize = 1;

/// What a request says of its listener's privacy. An empty string is none.
#[derive(Clone, Copy, Debug, Default)]
pub struct Signals<'a> {
    pub lmt: bool,
    pub coppa: bool,
    pub gpc: bool,
    /// If it is not known, the GDPR applies where there is a TC string.
    pub gdpr: Option<bool>,
    pub tcf: &'a [u8],
    pub gpp: &'a [u8],
    pub gpp_sid: Sections,
    pub us_privacy: &'a [u8],
}

/// A set of GPP's section ids, a bit for each. The last bit stands for all higher ones, of which none is known.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sections(u64);

impl Signals<'_> {
    pub fn restriction(&self, tcf_vendor_id: Option<u16>) -> Option<Restriction> {
        self.check(tcf_vendor_id).err()
    }

    fn check(&self, tcf_vendor_id: Option<u16>) -> Result<(), Restriction> {
        require(!self.lmt, Restriction::Lmt)?;
        require(!self.coppa, Restriction::Coppa)?;
        require(!self.gpc, Restriction::Gpc)?;
        if !self.us_privacy.is_empty() {
            let has_opted_out = gpp::us_privacy(self.us_privacy).ok_or(Restriction::UnreadableUsPrivacy)?;
            require(!has_opted_out, Restriction::UsPrivacy)?;
        }
        let tcf_section = self.check_gpp()?;
        let has_tc_string = !self.tcf.is_empty() || (!tcf_section.is_empty() && self.gpp_sid.is_empty());
        if !self.gdpr.unwrap_or(has_tc_string) && !self.gpp_sid.has(TCF_EU) && !self.gpp_sid.has(OLD_TCF_EU) {
            return Ok(());
        }
        // Where there are two TC strings, both must give consent.
        let strings = [self.tcf, if tcf_section == self.tcf { &[] } else { tcf_section }];
        require(strings.iter().any(|text| !text.is_empty()), Restriction::TcfMissing)?;
        for text in strings.into_iter().filter(|text| !text.is_empty()) {
            let consent = tcf::read(text, tcf_vendor_id.ok_or(Restriction::NoTcfVendorId)?);
            let Consent { is_valid, is_given, is_barred, .. } = consent.ok_or(Restriction::UnreadableTcf)?;
            require(is_valid && is_given && !is_barred, Restriction::Tcf)?;
        }
        Ok(())
    }

    /// Checks every section that applies but the EU's, and returns that one.
    fn check_gpp(&self) -> Result<&[u8], Restriction> {
        let named = self.gpp_sid;
        let mut verdict = Ok(());
        let mut tcf_section = &[][..];
        // The sections that are named, and have yet to be found. Those below Canada's need not be there.
        let mut missing = Sections(named.0 >> TCF_CANADA << TCF_CANADA);
        // A string that cannot be read does no harm if none of the sections that apply would be looked for in it.
        let matters = named.is_empty() || !missing.is_empty() || named.has(TCF_EU);
        if !self.us_privacy.is_empty() {
            missing.remove(US_PRIVACY);
        }
        let read = gpp::for_each_section(self.gpp, |id, text| {
            match id {
                TCF_EU => tcf_section = text,
                // Canada's section is not read, so where it applies there is no telling.
                TCF_CANADA if named.has(id) => verdict = verdict.and(Err(Restriction::UnreadableGpp)),
                US_PRIVACY.. if named.is_empty() || named.has(id) => {
                    verdict = verdict.and_then(|()| check_us_section(id, text))
                }
                _ => {}
            }
            missing.remove(id);
        });
        require(read.is_some() || self.gpp.is_empty() || !matters, Restriction::UnreadableGpp)?;
        verdict?;
        require(missing.is_empty(), Restriction::UnreadableGpp)?;
        Ok(tcf_section)
    }
}

impl Sections {
    /// Adds a section that applies. It passes over 0, which platforms send while they do not know which applies, and 3
    /// and 4, which are GPP's own parts and no law's.
    pub fn insert(&mut self, id: u64) {
        match id {
            0 | 3 | 4 => {}
            // Bit 0 is no section's, and keeps the set from being empty.
            _ if id as u32 == NO_SECTION => self.0 |= 1,
            _ => self.0 |= 1 << id.min(63),
        }
    }

    fn remove(&mut self, id: usize) {
        self.0 &= !(1 << id.min(63));
    }

    fn has(self, id: usize) -> bool {
        self.0 >> id.min(63) & 1 == 1
    }

    fn is_empty(self) -> bool {
        self.0 == 0
    }
}

fn check_us_section(id: usize, text: &[u8]) -> Result<(), Restriction> {
    let OptOuts { sale, sharing, targeted_ads, gpc } = gpp::us_section(id, text).ok_or(Restriction::UnreadableGpp)?;
    require(!(sale || sharing || targeted_ads), Restriction::Gpp)?;
    require(!gpc, Restriction::Gpc)
}

fn require(holds: bool, otherwise: Restriction) -> Result<(), Restriction> {
    if holds { Ok(()) } else { Err(otherwise) }
}

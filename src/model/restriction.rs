//! Why a listener is not to be targeted.

/// The table under "Consent" in `docs/ad-server.md` says when each applies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Restriction {
    Lmt,
    Coppa,
    UsPrivacy,
    Gpp,
    Gpc,
    Tcf,
    TcfMissing,
    NoTcfVendorId,
    UnreadableUsPrivacy,
    UnreadableGpp,
    UnreadableTcf,
    Erased,
}

impl Restriction {
    /// In the order of the variants. Callers and dashboards see these names, so they must never change.
    pub const NAMES: [&str; 12] = [
        "lmt",
        "coppa",
        "us_privacy",
        "gpp",
        "gpc",
        "tcf",
        "tcf_missing",
        "no_tcf_vendor_id",
        "unreadable_us_privacy",
        "unreadable_gpp",
        "unreadable_tcf",
        "erased",
    ];

    pub fn name(self) -> &'static str {
        Restriction::NAMES[self as usize]
    }
}

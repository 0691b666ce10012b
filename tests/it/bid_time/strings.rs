//! Consent strings from the IAB's encoder, for tests and benchmarks.

pub const VENDOR: u16 = 7;
pub const TC_FOR_VENDOR: &str = "CQwTMoAQwTMoAAHAAAENAAFgAP_gAAAAAAAAADgIAAAAAAAA.IAEAMAAA.YAAAAAAAAAAA";
pub const TC_FOR_ANOTHER: &str = "CQwTMoAQwTMoAAHAAAENAAFgAP_gAAAAAAAAAEAEAAAAAAAA.IAEAMAAA.YAAAAAAAAAAA";
/// It gives consent to about 900 vendors, as a string from a publisher who lists them all does.
pub const TC_FOR_MANY: &str = "\
    CQwTMoAQwTMoAAHAAAENAAFgAP_gAAAAAAAAK8J_4c6KV8_1nc6IYf_zk68uXt08Lnvj3fP2-_-W95lcrx3_yNoa4a55-_ZvN39qf-f83T8w9O\
    nvnuPHM_1Niu63fT-i1z4Xc3nfL03vjBlv5_4325-xkFf39nOb0375eQH_9vXzG3r_bP8l91a6838qWz75_7fP4devnH3nLX1-5J-f9vJvp9p_\
    rL6k3a7_W3_PI9VqryHWNr_9-0nGvv7_S_tb73Jo2_zfv74unFY0FeADgEJFKAaqyKUEINPACNeXJSwCFgkgoGBJNR7CeEAmBgLagCQEUNMA9K\
    Axm5IRKGLKTgEQCATyinHiCASCBUNYNJZAIowDqYiqgITXwAg2Y20TZEcYwACh0CkMyQ0MLIC58QIQgY1LoDuCyqBNcY4QDBwMxcBjAEvAChzD\
    BJgeEgnOAyA3w-wURhhCLNVzITsEEeCAUpCAAkAOjCCjFlVuoeQAVgEATZYCQY4FRisCAAAA.IK8J_4c6KV8_1nc6IYf_zk68uXt08Lnvj3fP2\
    -_-W95lcrx3_yNoa4a55-_ZvN39qf-f83T8w9OnvnuPHM_1Niu63fT-i1z4Xc3nfL03vjBlv5_4325-xkFf39nOb0375eQH_9vXzG3r_bP8l91\
    a6838qWz75_7fP4devnH3nLX1-5J-f9vJvp9p_rL6k3a7_W3_PI9VqryHWNr_9-0nGvv7_S_tb73Jo2_zfv74unFY0AAA.YAAAAAAAAAAA";
/// These three have only the US national section, 7.
pub const GPP_ALLOWS: &str = "DBABLA~CAAqAAAAAABA.QA";
pub const GPP_BARS_SHARING: &str = "DBABLA~CAAkAAAAAABA.QA";
pub const GPP_WITH_GPC: &str = "DBABLA~CAAgAAAAAABA.YA";
/// It opts out of sale in California's section, 8, and not in Virginia's, 9.
pub const GPP_OF_TWO_STATES: &str = "DBABh4A~BAQAAABA.QA~BAgAABA";

//! Loops that the compiler does not vectorise well by itself. Each has a plain twin, for other processors.
#![allow(unsafe_code)]

/// For each of `values`, how many of `others` are below it. All must be below 2^31.
#[inline(always)]
pub fn count_below(values: &[u32; 32], others: &[u32]) -> [u32; 32] {
    #[cfg(target_arch = "x86_64")]
    if std::arch::is_x86_feature_detected!("avx2") {
        // SAFETY: The processor has AVX2.
        return unsafe { count_below_wide(values, others) };
    }
    count_below_plainly(values, others)
}

fn count_below_plainly(values: &[u32; 32], others: &[u32]) -> [u32; 32] {
    let mut counts = [0; 32];
    for other in others {
        counts.iter_mut().zip(values).for_each(|(count, value)| *count += u32::from(other < value));
    }
    counts
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
#[inline]
fn count_below_wide(values: &[u32; 32], others: &[u32]) -> [u32; 32] {
    use std::arch::x86_64::*;
    // SAFETY: The two types have the same size, and any bits are a value of either.
    let values = unsafe { std::mem::transmute::<[u32; 32], [__m256i; 4]>(*values) };
    let mut counts = [_mm256_setzero_si256(); 4];
    for other in others {
        let other = _mm256_set1_epi32(*other as i32);
        for (count, value) in counts.iter_mut().zip(values) {
            *count = _mm256_sub_epi32(*count, _mm256_cmpgt_epi32(value, other));
        }
    }
    // SAFETY: As above.
    unsafe { std::mem::transmute::<[__m256i; 4], [u32; 32]>(counts) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_twins_agree() {
        let mut random = fastrand::Rng::with_seed(1);
        for count in 0..100 {
            let values = std::array::from_fn(|_| random.u32(..200));
            let others = Vec::from_iter((0..count).map(|_| random.u32(..200)));
            assert_eq!(count_below(&values, &others), count_below_plainly(&values, &others));
        }
    }
}

//! Guesses what a misspelt name was meant to be.

/// The known name that is nearest to `name`, if one is near enough to be a likely slip.
pub fn closest<'a>(name: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let name: String = name.chars().take(64).collect::<String>().to_lowercase();
    let distance = |known: &'a str| {
        let edits = strsim::osa_distance(&name, known);
        let is_part = name.len() >= 3 && known.len() >= 3 && is_part_of_either(&name, known);
        (edits <= (name.len() / 3).max(1) || is_part).then_some((edits, known))
    };
    known.into_iter().filter_map(distance).min_by_key(|&(edits, _)| edits).map(|(_, known)| known)
}

fn is_part_of_either(a: &str, b: &str) -> bool {
    a.contains(b) || b.contains(a)
}

/// "; did you mean `x`?", or nothing if no known name is near.
pub fn did_you_mean<'a>(name: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    closest(name, known).map_or_else(String::new, |known| format!("; did you mean `{known}`?"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slips_and_parts_are_matched_but_strangers_are_not() {
        let known = ["m", "dtype", "swizzle", "gmem_shape", "slice_shape"];
        assert_eq!(closest("SWIZLE", known), Some("swizzle"));
        assert_eq!(closest("dtpye", known), Some("dtype"));
        assert_eq!(closest("smem_shape", known), Some("gmem_shape"));
        assert_eq!(closest("slice", known), Some("slice_shape"));
        assert_eq!(closest("swizzle_in_bytes", known), Some("swizzle"));
        assert_eq!(closest("comment", known), None);
    }
}

//! A kernel's name for people.

use cpp_demangle::{DemangleOptions, ParseOptions, Symbol};

/// CUTLASS's names have thousands of letters.
const MAX_LETTERS: usize = 120;
const MAX_RECURSION: u32 = 512;

/// Without its parameters, and with as many levels of its template arguments as fit.
pub fn demangled(symbol: &str) -> String {
    let parsed =
        Symbol::new_with_options(symbol, &ParseOptions::default().recursion_limit(MAX_RECURSION));
    let options =
        DemangleOptions::new().no_params().no_return_type().recursion_limit(MAX_RECURSION);
    let whole = parsed.ok().filter(|_| symbol.starts_with("_Z"));
    let whole =
        whole.and_then(|it| it.demangle_with_options(&options).ok()).unwrap_or(symbol.into());
    let mut names = (0..8).rev().map(|levels| down_to(&whole, levels));
    names.find(|name| name.len() <= MAX_LETTERS).unwrap_or_else(|| down_to(&whole, 0))
}

fn down_to(name: &str, levels: usize) -> String {
    let (mut short, mut depth) = (String::new(), 0usize);
    for letter in name.replace(" >", ">").chars() {
        depth = depth.saturating_sub(usize::from(letter == '>'));
        if depth <= levels {
            short.push(letter);
            short += if letter == '<' && depth == levels { "..." } else { "" };
        }
        depth += usize::from(letter == '<');
    }
    short
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_loses_its_parameters_and_a_long_one_its_deepest_arguments() {
        assert_eq!(demangled("_Z9vectorAddPKfS0_Pfi"), "vectorAdd");
        assert_eq!(demangled("_ZN2ns6reduceIfLi256EEEvPT_"), "ns::reduce<float, 256>");
        assert_eq!(demangled("f"), "f");
        let long = format!("_Z1kI5OuterI200{}EEvv", "x".repeat(200));
        assert_eq!(demangled(&long), "k<Outer<...>>");
    }
}

//! Reduces MLIR locations to the user's own line, and the calls that lead there.

use rustc_hash::FxHashMap;
use tilesim_isa::{Site, SiteId, Sites};

use super::cursor::{Cursor, Parsed, unescape};

#[derive(Clone, Copy, Default)]
pub(super) struct Location<'t> {
    pub site: SiteId,
    /// The outermost name.
    pub name: Option<&'t str>,
    /// What is inlined here is a loop's body, with lines of its own.
    is_loop: bool,
}

#[derive(Default)]
pub(super) struct Locations<'t> {
    pub sites: Sites,
    aliases: FxHashMap<&'t str, Location<'t>>,
    interned: FxHashMap<(&'t str, u32, u32), SiteId>,
    /// By the place and its caller.
    calls: FxHashMap<(SiteId, SiteId), SiteId>,
}

impl<'t> Locations<'t> {
    /// Reads every `#name = loc(…)` line. Most follow the operations that use them.
    pub fn read_aliases(text: &'t str) -> Parsed<Self> {
        let mut locations = Locations::default();
        let mut cursor = Cursor::new(text);
        let mut line_start = 0;
        for line in text.split_inclusive('\n') {
            cursor.position = line_start;
            line_start += line.len();
            if line.starts_with('#') && cursor.eat("#") {
                let name = cursor.identifier()?;
                if cursor.eat("=")
                    && let Some(location) = locations.trailing(&mut cursor)?
                {
                    locations.aliases.insert(name, location);
                }
            }
        }
        Ok(locations)
    }

    /// A `loc(…)`, if one comes next.
    pub fn trailing(&mut self, text: &mut Cursor<'t>) -> Parsed<Option<Location<'t>>> {
        if !text.eat("loc(") {
            return Ok(None);
        }
        let location = self.parse(text)?;
        text.expect(")")?;
        Ok(Some(location))
    }

    fn parse(&mut self, text: &mut Cursor<'t>) -> Parsed<Location<'t>> {
        text.nested(|text| {
            if text.eat("#") {
                let name = text.identifier()?;
                let location = self.aliases.get(name).copied();
                location.ok_or_else(|| text.error(format!("location #{name} is not defined")))
            } else if text.eat("unknown") {
                Ok(Location::default())
            } else if text.eat("callsite(") {
                let callee = self.parse(text)?;
                text.expect("at")?;
                let caller = self.parse(text)?;
                text.expect(")")?;
                // JAX's lowering cache reuses the first lowering of an operation, whose line it
                // leaves as the callee. The caller is the line that this use stands on.
                Ok(first_known(if caller.is_loop { [callee, caller] } else { [caller, callee] }))
            } else if text.eat("fused") {
                // JAX's own `callsite` is ambiguous, so the hook marks a true chain of calls.
                let is_loop = text.eat("<\"loop\">");
                let is_chain = is_loop || text.eat("<\"calls\">");
                if text.touches(b'<') {
                    text.group()?;
                }
                text.expect("[")?;
                let parts = text.list("]", |text| self.parse(text))?;
                Ok(match is_chain {
                    true => Location { site: self.chain(&parts), name: None, is_loop },
                    false => first_known(parts),
                })
            } else {
                self.parse_file_or_name(text)
            }
        })
    }

    /// The first of `places`, as called from the others.
    fn chain(&mut self, places: &[Location]) -> SiteId {
        let known = places.iter().rev().map(|it| it.site).filter(|&it| it != SiteId::UNKNOWN);
        let innermost = known.reduce(|caller, callee| {
            *self.calls.entry((callee, caller)).or_insert_with(|| {
                let site = self.sites[callee].clone().called_from(&self.sites[caller]);
                self.sites.push(site)
            })
        });
        innermost.unwrap_or_default()
    }

    fn parse_file_or_name(&mut self, text: &mut Cursor<'t>) -> Parsed<Location<'t>> {
        let string = text.raw_string()?;
        if text.eat("(") {
            let child = self.parse(text)?;
            text.expect(")")?;
            return Ok(Location { name: Some(string), ..child });
        }
        if !text.eat(":") {
            return Ok(Location { name: Some(string), ..Location::default() });
        }
        let line = text.integer()?;
        let column = if text.eat(":") { text.integer()? } else { 0 };
        if text.eat("to") {
            text.take_while(|byte| byte.is_ascii_digit() || matches!(byte, b' ' | b':'));
        }
        let sites = &mut self.sites;
        let site = self.interned.entry((string, line, column));
        let site = *site
            .or_insert_with(|| sites.push(Site { column, ..Site::new(unescape(string), line) }));
        Ok(Location { site, ..Location::default() })
    }
}

fn first_known<'t>(locations: impl IntoIterator<Item = Location<'t>>) -> Location<'t> {
    locations.into_iter().find(|location| location.site != SiteId::UNKNOWN).unwrap_or_default()
}

//! Lowers a function's body, basic block by basic block.

use rustc_hash::{FxHashMap, FxHashSet};
use tilesim_isa::SiteId;
use tilesim_isa::gpu::Op;
use tilesim_isa::gpu::alu::{Comparison, IntOp};

use super::flow::Flow;
use super::for_each_statement;
use super::stack::Depot;
use crate::gpu::ptx::scopes::{Place, Symbol};
use crate::gpu::ptx::{Label, Lowering, Modifiers};
use crate::gpu::{Lowered, MAX_INSTRUCTIONS, Refusal, invalid, unsupported};
use crate::ptx::{Function, Instruction, Operand, Statement};

const MAX_BLOCKS: usize = 1 << 15;
/// The process is asked for room again after so much work.
const WORK_AT_ONCE: usize = 100_000;
/// With its line and its register.
const BYTES_FOR_AN_INSTRUCTION: u64 = 512;

pub(super) struct Item<'p> {
    pub instruction: &'p Instruction,
    pub scope: Option<usize>,
    pub site: SiteId,
}

pub(super) struct Block<'p> {
    label: Label,
    pub items: Vec<Item<'p>>,
}

/// The blocks so far, in the order of the text.
struct Text<'p> {
    blocks: Vec<Block<'p>>,
    /// The labels that are more than marks for a debugger.
    targets: FxHashSet<&'p str>,
    source: Option<SiteId>,
}

fn ends_a_block(instruction: &Instruction) -> bool {
    matches!(instruction.mnemonic(), "bra" | "brx" | "ret" | "exit" | "trap")
}

impl<'p> Lowering<'_, 'p> {
    /// `offsets` are those of the entry's parameters.
    pub(super) fn kernel(&mut self, entry: &'p Function, offsets: &[u32]) -> Lowered {
        self.scopes.open();
        for (formal, &offset) in entry.parameters.iter().zip(offsets) {
            self.scopes.declare_variable(formal, Place::Parameter(offset));
        }
        self.body(entry.statements(), self.registers.len(), None)
    }

    /// Its registers are those from `first` on. Only the entry has no `call_site`.
    pub(super) fn body(
        &mut self,
        body: &'p [Statement],
        first: usize,
        call_site: Option<SiteId>,
    ) -> Lowered {
        let source = self.linkage().locations.enter(call_site);
        let mut text = Text { blocks: Vec::new(), targets: FxHashSet::default(), source };
        for_each_statement(body, &mut |statement| match statement {
            Statement::BranchTargets(_, labels) => {
                text.targets.extend(labels.iter().map(|it| &**it))
            }
            Statement::Instruction(instruction) if instruction.mnemonic() == "bra" => {
                instruction
                    .operands
                    .iter()
                    .for_each(|it| it.for_each_name(&mut |name| _ = text.targets.insert(name)));
            }
            _ => {}
        });
        let outermost = self.scopes.current;
        text.blocks.push(Block { label: self.builder.label(), items: Vec::new() });
        self.split(body, &mut text)?;
        let (blocks, mut successors) = (&text.blocks, Vec::new());
        let numbers: FxHashMap<_, _> =
            blocks.iter().zip(0..).map(|(block, at)| (block.label, at)).collect();
        let falls_through = |block: &Block| {
            block.items.last().is_none_or(|last| {
                last.instruction.guard.is_some() || !ends_a_block(last.instruction)
            })
        };
        for (at, block) in blocks.iter().enumerate() {
            let targets = block.items.last().map_or_else(Vec::new, |last| self.targets(last));
            self.spend(targets.len())?;
            let next = Some(at + 1).filter(|&next| next < blocks.len() && falls_through(block));
            successors.push(
                targets
                    .iter()
                    .filter_map(|label| numbers.get(label).copied())
                    .chain(next)
                    .collect::<Vec<_>>(),
            );
        }
        let flow = Flow::new(&successors);
        self.choose_carried(blocks, &flow, first);

        let (mut everywhere, depot) = (None, Depot::of(body));
        for (rank, &at) in flow.order.iter().enumerate() {
            self.builder.bind(blocks[at].label);
            blocks[at].items.iter().try_for_each(|item| self.item(item, depot.as_ref()))?;
            (self.scopes.current, self.guard) = (outermost, None);
            self.store_carried();
            match blocks.get(at + 1) {
                _ if !falls_through(&blocks[at]) => {}
                None => self.leave()?,
                Some(next) if flow.rank[at + 1] != rank + 1 => {
                    self.builder.branch_if(None, next.label)
                }
                Some(_) => {}
            }
            for &head in successors[at].iter().filter(|&&next| flow.rank[next] <= rank) {
                self.builder.end_loop(blocks[head].label, None);
            }
            // Only what the first block has computed is there in every other.
            let scope = *everywhere.get_or_insert(self.builder.open_scope());
            self.builder.close_scope(scope);
        }
        Ok(())
    }

    /// Counts work that inlining can multiply.
    pub(in crate::gpu::ptx) fn spend(&mut self, work: usize) -> Lowered {
        let Some(linkage) = &mut self.linkage else { return Ok(()) };
        linkage.work += work;
        let work = linkage.work.max(self.builder.len());
        if work > MAX_INSTRUCTIONS {
            return unsupported(format!(
                "kernels of over {MAX_INSTRUCTIONS} instructions and registers, with their calls inlined"
            ));
        }
        if work > linkage.affordable_work {
            let ahead = work + WORK_AT_ONCE - linkage.affordable_work;
            linkage.affordable_work += ahead;
            // The lists so far may double, and the passes over them need room of their own.
            let bytes = (ahead + self.builder.len() / 2) as u64 * BYTES_FOR_AN_INSTRUCTION;
            if !(linkage.module.has_room)(bytes) {
                return unsupported(
                    "a kernel of this size in the memory that this process has left",
                );
            }
        }
        Ok(())
    }

    fn split(&mut self, statements: &'p [Statement], text: &mut Text<'p>) -> Lowered {
        self.spend(statements.len() + 1)?;
        self.open_scope(statements)?;
        for statement in statements {
            match statement {
                Statement::Scope(inner) => self.split(inner, text)?,
                Statement::Label(name) if text.targets.contains(&**name) => {
                    text.blocks.push(Block { label: self.label(name)?, items: Vec::new() });
                }
                Statement::Location(location) => {
                    text.source = self.linkage().locations.follow(location).or(text.source);
                }
                Statement::Instruction(instruction) => {
                    let locations = &mut self.linkage().locations;
                    let site =
                        text.source.unwrap_or_else(|| locations.id_in_module(instruction.at));
                    let last = text.blocks.len() - 1;
                    text.blocks[last].items.push(Item {
                        instruction,
                        scope: self.scopes.current,
                        site,
                    });
                    if ends_a_block(instruction) {
                        text.blocks.push(Block { label: self.builder.label(), items: Vec::new() });
                    }
                }
                _ => {}
            }
        }
        self.scopes.close();
        if text.blocks.len() > MAX_BLOCKS {
            unsupported(format!("functions of over {MAX_BLOCKS} basic blocks"))
        } else {
            Ok(())
        }
    }

    /// A name that is no label is left for the instruction's own lowering to report.
    fn targets(&mut self, item: &Item) -> Vec<Label> {
        self.scopes.current = item.scope;
        let Some(Operand::Name(name)) = item.instruction.operands.last() else { return Vec::new() };
        match self.scopes.find(name).filter(|_| ends_a_block(item.instruction)) {
            Some(Symbol::Label(label)) => vec![label],
            Some(Symbol::Targets(names)) => {
                names.iter().filter_map(|name| self.label(name).ok()).collect()
            }
            _ => Vec::new(),
        }
    }

    fn item(
        &mut self,
        &Item { instruction, scope, site }: &Item,
        depot: Option<&Depot>,
    ) -> Lowered {
        (self.scopes.current, self.builder.site) = (scope, site);
        let bounded = depot.and_then(|depot| self.bounded(instruction, depot));
        self.spend(0)
            .and_then(|()| self.instruction(bounded.as_ref().unwrap_or(instruction)))
            .map_err(|refusal| Refusal::Located(self.locate(refusal, instruction.at)))
    }

    /// `brx.idx`
    pub(in crate::gpu::ptx) fn indexed_branch(
        &mut self,
        m: &mut Modifiers,
        operands: &[Operand],
    ) -> Lowered {
        m.take("uni");
        let [index, Operand::Name(list)] = operands else {
            return invalid("expected an index and a list");
        };
        let Some(Symbol::Targets(names)) = self.scopes.find(list) else {
            return invalid(format!("`{list}` is not a list of `.branchtargets`"));
        };
        let index = self.read(index, 32)?;
        self.store_carried();
        for (number, name) in (0..).zip(names) {
            let (is_it, label) =
                (self.builder.compare_with(Comparison::Equal, index, number), self.label(name)?);
            let is_taken =
                self.guard.map_or(is_it, |guard| self.builder.int(IntOp::And, guard, is_it));
            self.builder.branch_if(Some(is_taken), label);
        }
        self.emit(Op::Trap { message: "the index of `brx.idx` is outside its list".into() })
    }
}

"""The machine code that runs stages: the calling thread leads, and workers help with long ones.

The leader does a short stage alone, with no atomic operation. A long one it posts on the board,
where tickets count up for the life of the process: whoever takes a ticket below `limit` has a task,
and until that is finished the stage stays posted. So no thread waits for another to *arrive*, and
a worker that wakes late, or never, costs nothing. If another leader has the board, this one works
alone.

A worker looks at the board for about a millisecond after its last task, since the next stage often
comes that soon. Then it sleeps on a lock, its bell, which a leader releases.
"""

MOST_WORKERS = 255
_HEAD_WORDS = 32
BOARD_WORDS = _HEAD_WORDS + 2 * MOST_WORKERS


def bell_of(worker: int) -> int:
    """Return which word of the board holds a worker's lock."""
    return _HEAD_WORDS + 2 * worker + 1


# The board's words, with those that different threads write on different cache lines:
#   0 pause, 1 acquire, 2 release: functions
#   8 the posted stage or null, 9 its first ticket, 10 limit, 11 how many workers may help
#   16 tickets taken;  24 tasks finished;  from 32: for each worker, whether it sleeps, and its bell
_SHARED = """
%Stage = type { ptr, ptr, i64, i64, i64 }  ; function, entry, length, tasks, helpers
%Piece = type { ptr, ptr, i64, i64 }       ; kernel, entry, first block, end block

; Does a part of a stage's range. With no function, the entry lists where each run of pieces starts.
define private void @work(ptr %at, i64 %first, i64 %end) nounwind {
start:
  %stage = load %Stage, ptr %at
  %function = extractvalue %Stage %stage, 0
  %entry = extractvalue %Stage %stage, 1
  %listed = icmp eq ptr %function, null
  br i1 %listed, label %list, label %whole
whole:
  call void %function(ptr %entry, i64 %first, i64 %end)
  ret void
list:
  %head.at = getelementptr ptr, ptr %entry, i64 %first
  %tail.at = getelementptr ptr, ptr %entry, i64 %end
  %head = load ptr, ptr %head.at
  %tail = load ptr, ptr %tail.at
  %mode = call i64 @keep_subnormals()
  br label %one
one:
  %cursor = phi ptr [ %head, %list ], [ %next, %one ]
  %piece = load %Piece, ptr %cursor
  %kernel = extractvalue %Piece %piece, 0
  %words = extractvalue %Piece %piece, 1
  %from = extractvalue %Piece %piece, 2
  %to = extractvalue %Piece %piece, 3
  call void %kernel(ptr %words, i64 %from, i64 %to)
  %next = getelementptr %Piece, ptr %cursor, i64 1
  %more = icmp ne ptr %next, %tail
  br i1 %more, label %one, label %done
done:
  call void @set_mode(i64 %mode)
  ret void
}

; Does one task of the posted stage, and returns false if none is left for this thread.
define private i1 @take(ptr %board, i64 %worker) nounwind {
start:
  %posted = getelementptr i64, ptr %board, i64 8
  %base.at = getelementptr i64, ptr %board, i64 9
  %limit.at = getelementptr i64, ptr %board, i64 10
  %helpers.at = getelementptr i64, ptr %board, i64 11
  %taken = getelementptr i64, ptr %board, i64 16
  %finished = getelementptr i64, ptr %board, i64 24
  br label %look
look:
  %ticket = load atomic i64, ptr %taken seq_cst, align 8
  %limit = load atomic i64, ptr %limit.at seq_cst, align 8
  %helpers = load atomic i64, ptr %helpers.at monotonic, align 8
  %open = icmp slt i64 %ticket, %limit
  %wanted = icmp slt i64 %worker, %helpers
  %may = and i1 %open, %wanted
  br i1 %may, label %claim, label %none
claim:
  %after = add i64 %ticket, 1
  %swap = cmpxchg ptr %taken, i64 %ticket, i64 %after seq_cst seq_cst
  %won = extractvalue { i64, i1 } %swap, 1
  br i1 %won, label %run, label %look
run:
  %at = load atomic ptr, ptr %posted monotonic, align 8
  %base = load i64, ptr %base.at
  %stage = load %Stage, ptr %at
  %length = extractvalue %Stage %stage, 2
  %tasks = extractvalue %Stage %stage, 3
  %task = sub i64 %ticket, %base
  %low = mul i64 %task, %length
  %high = add i64 %low, %length
  %first = udiv i64 %low, %tasks
  %end = udiv i64 %high, %tasks
  call void @work(ptr %at, i64 %first, i64 %end)
  atomicrmw add ptr %finished, i64 1 release
  ret i1 true
none:
  ret i1 false
}
"""

LEADER = (
    _SHARED
    + """
; Runs stages in order, and returns how many are done: fewer than all if a check has failed.
define i64 @lead(ptr %stages, i64 %count, ptr %board, i64 %workers) nounwind {
start:
  br label %test
test:
  %number = phi i64 [ 0, %start ], [ %following, %next ]
  %more = icmp slt i64 %number, %count
  br i1 %more, label %begin, label %leave
begin:
  %at = getelementptr %Stage, ptr %stages, i64 %number
  %stage = load %Stage, ptr %at
  %length = extractvalue %Stage %stage, 2
  %tasks = extractvalue %Stage %stage, 3
  %useful = extractvalue %Stage %stage, 4
  %checks = icmp eq i64 %tasks, 0
  br i1 %checks, label %check, label %choose
check:
  %function = extractvalue %Stage %stage, 0
  %entry = extractvalue %Stage %stage, 1
  %failed = call i1 %function(ptr %entry, i64 0, i64 %length)
  br i1 %failed, label %leave, label %next
choose:
  %fewer = icmp slt i64 %useful, %workers
  %helpers = select i1 %fewer, i64 %useful, i64 %workers
  %long = icmp sgt i64 %helpers, 0
  br i1 %long, label %offer, label %alone
offer:
  %shared = call i1 @share(ptr %board, ptr %at, i64 %tasks, i64 %helpers)
  br i1 %shared, label %next, label %alone
alone:
  call void @work(ptr %at, i64 0, i64 %length)
  br label %next
next:
  %following = add i64 %number, 1
  br label %test
leave:
  ret i64 %number
}

; Posts a stage, wakes sleepers and takes tasks to the end. Returns false if the board is in use.
define private i1 @share(ptr %board, ptr %at, i64 %tasks, i64 %helpers) nounwind {
start:
  %release.at = getelementptr i64, ptr %board, i64 2
  %posted = getelementptr i64, ptr %board, i64 8
  %base.at = getelementptr i64, ptr %board, i64 9
  %limit.at = getelementptr i64, ptr %board, i64 10
  %helpers.at = getelementptr i64, ptr %board, i64 11
  %finished = getelementptr i64, ptr %board, i64 24
  %swap = cmpxchg ptr %posted, ptr null, ptr %at acquire monotonic
  %free = extractvalue { ptr, i1 } %swap, 1
  br i1 %free, label %post, label %busy
busy:
  ret i1 false
post:
  %base = load atomic i64, ptr %limit.at monotonic, align 8
  %limit = add i64 %base, %tasks
  store i64 %base, ptr %base.at
  store atomic i64 %helpers, ptr %helpers.at monotonic, align 8
  store atomic i64 %limit, ptr %limit.at seq_cst, align 8
  br label %rouse
rouse:
  %worker = phi i64 [ 0, %post ], [ %another, %roused ]
  %sleeps = getelementptr [2 x i64], ptr %board, i64 %worker, i64 32
  %slept = atomicrmw xchg ptr %sleeps, i64 0 seq_cst
  %asleep = icmp ne i64 %slept, 0
  br i1 %asleep, label %ring, label %roused
ring:
  %bell.at = getelementptr i64, ptr %sleeps, i64 1
  %bell = load ptr, ptr %bell.at
  %release = load ptr, ptr %release.at
  call void %release(ptr %bell)
  br label %roused
roused:
  %another = add i64 %worker, 1
  %more = icmp slt i64 %another, %helpers
  br i1 %more, label %rouse, label %work
work:
  %took = call i1 @take(ptr %board, i64 -1)
  br i1 %took, label %work, label %look
look:
  %done = load atomic i64, ptr %finished acquire, align 8
  %ready = icmp eq i64 %done, %limit
  br i1 %ready, label %leave, label %wait
wait:
  %pause = load ptr, ptr %board
  call i32 %pause()
  br label %look
leave:
  store atomic ptr null, ptr %posted release, align 8
  ret i1 true
}
"""
)

WORKER = (
    _SHARED
    + """
define void @serve(ptr %board, i64 %worker) nounwind {
start:
  %acquire.at = getelementptr i64, ptr %board, i64 1
  %sleeps = getelementptr [2 x i64], ptr %board, i64 %worker, i64 32
  %bell.at = getelementptr i64, ptr %sleeps, i64 1
  %pause = load ptr, ptr %board
  %acquire = load ptr, ptr %acquire.at
  %bell = load ptr, ptr %bell.at
  br label %look
look:
  %idle = phi i64 [ 0, %start ], [ 0, %look ], [ %longer, %wait ], [ 0, %stay ], [ 0, %sleep ]
  %took = call i1 @take(ptr %board, i64 %worker)
  br i1 %took, label %look, label %wait
wait:
  call i32 %pause()
  %longer = add i64 %idle, 1
  %patient = icmp slt i64 %longer, 2000
  br i1 %patient, label %look, label %retire
retire:  ; a stage that was posted before this store has rung no bell, so look once more
  store atomic i64 1, ptr %sleeps seq_cst, align 8
  %late = call i1 @take(ptr %board, i64 %worker)
  br i1 %late, label %stay, label %sleep
stay:  ; if a leader has rung meanwhile, the bell must be taken again
  %unrung = atomicrmw xchg ptr %sleeps, i64 0 seq_cst
  %silent = icmp ne i64 %unrung, 0
  br i1 %silent, label %look, label %sleep
sleep:
  call i32 %acquire(ptr %bell, i32 1)
  br label %look
}
"""
)

# Another library may have set a thread to flush subnormal numbers. Updates run without that.
_MXCSR = """
define private void @set_mode(i64 %mode) nounwind {
  %at = alloca i32
  %word = trunc i64 %mode to i32
  store i32 %word, ptr %at
  call void @llvm.x86.sse.ldmxcsr(ptr %at)
  ret void
}

define private i64 @keep_subnormals() nounwind {
  %at = alloca i32
  call void @llvm.x86.sse.stmxcsr(ptr %at)
  %word = load i32, ptr %at
  %mode = zext i32 %word to i64
  %kept = and i64 %mode, -32833  ; without "flush to zero" and "denormals are zero"
  call void @set_mode(i64 %kept)
  ret i64 %mode
}

declare void @llvm.x86.sse.ldmxcsr(ptr)
declare void @llvm.x86.sse.stmxcsr(ptr)
"""

_FPCR = """
define private void @set_mode(i64 %mode) nounwind {
  call void @llvm.aarch64.set.fpcr(i64 %mode)
  ret void
}

define private i64 @keep_subnormals() nounwind {
  %mode = call i64 @llvm.aarch64.get.fpcr()
  %kept = and i64 %mode, -16777217  ; without "flush to zero"
  call void @set_mode(i64 %kept)
  ret i64 %mode
}

declare void @llvm.aarch64.set.fpcr(i64)
declare i64 @llvm.aarch64.get.fpcr()
"""

_NO_MODE = """
define private void @set_mode(i64 %mode) nounwind { ret void }
define private i64 @keep_subnormals() nounwind { ret i64 0 }
"""


def for_processor(source: str, triple: str) -> str:
    """Return `LEADER` or `WORKER` with the functions that differ among processors."""
    if triple.startswith("x86_64"):
        return source + _MXCSR
    return source + (_FPCR if triple.startswith(("aarch64", "arm64")) else _NO_MODE)

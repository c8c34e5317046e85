package client

import (
	"sync"

	"github.com/remotedram/remotedram/internal/protocol/request"
)

// requestList is recycled, since the requests of a batch would otherwise be most of its garbage.
type requestList struct{ requests []request.Request }

var requestLists = sync.Pool{New: func() any { return new(requestList) }}

func newRequestList() *requestList { return requestLists.Get().(*requestList) }

func (l *requestList) recycle() {
	clear(l.requests)
	l.requests = l.requests[:0]
	requestLists.Put(l)
}

// writeList is the same for writes.
type writeList struct{ writes []*write }

var writeLists = sync.Pool{New: func() any { return new(writeList) }}

func newWriteList() *writeList { return writeLists.Get().(*writeList) }

func (l *writeList) recycle() {
	clear(l.writes)
	l.writes = l.writes[:0]
	writeLists.Put(l)
}

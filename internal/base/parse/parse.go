// Package parse reads sizes, addresses, lists and ranges as people type them.
package parse

import (
	"fmt"
	"math"
	"net"
	"net/netip"
	"regexp"
	"strconv"
	"strings"
	"unicode"

	"github.com/dustin/go-humanize"

	"github.com/remotedram/remotedram/kvstore"
)

// DefaultPort is that of an address without one.
const DefaultPort = "7400"

// A comma only groups thousands: "1,5G" is refused, not read as 15G.
var sizePattern = regexp.MustCompile(`^(\d{1,3}(?:,\d{3})+|\d+(?:\.\d+)?|\.\d+)\s*(?:([kmgtp])i?)?b?$`)

// Size reads a number of bytes, such as "4GiB", "4G", "4 gb" or "1.5m". Every
// unit is a power of 1024, as is usual for memory.
func Size(text string) (int64, error) {
	if m := sizePattern.FindStringSubmatch(strings.ToLower(strings.TrimSpace(strings.ReplaceAll(text, "_", "")))); m != nil {
		if m[2] != "" {
			m[1] += m[2] + "ib"
		}
		if n, err := humanize.ParseBytes(m[1]); err == nil && n <= math.MaxInt64 {
			return int64(n), nil
		}
	}
	return 0, fmt.Errorf("%q is not a size such as 4096, 512MiB or 1.5G", text)
}

var unitAfterSpace = regexp.MustCompile(`\s+([a-zA-Z])`)

// Sizes reads a [List] of at least one [Size].
func Sizes(text string) ([]int64, error) {
	var sizes []int64
	for _, item := range nonEmptyList(unitAfterSpace.ReplaceAllString(text, "$1")) {
		size, err := Size(item)
		if err != nil {
			return nil, err
		}
		sizes = append(sizes, size)
	}
	return sizes, nil
}

// nonEmptyList keeps a text with no items as one, for its parser to refuse.
func nonEmptyList(text string) []string {
	if items := List(text); len(items) > 0 {
		return items
	}
	return []string{text}
}

// List splits at commas and spaces, and drops empty items.
func List(text string) []string {
	return strings.FieldsFunc(text, func(r rune) bool { return r == ',' || unicode.IsSpace(r) })
}

var hostPattern = regexp.MustCompile(`^[\w.-]*$`)

// Address reads HOST:PORT, HOST, :PORT or PORT, perhaps after "rdram://", and
// returns HOST:PORT. A port alone is on loopback.
func Address(text string) (string, error) {
	address := strings.TrimSuffix(strings.TrimPrefix(strings.TrimSpace(text), "rdram://"), "/")
	host, port, err := net.SplitHostPort(address)
	if err != nil {
		host, port = strings.TrimSuffix(strings.TrimPrefix(address, "["), "]"), DefaultPort
		if _, err := strconv.Atoi(address); err == nil {
			host, port = "127.0.0.1", address
		}
	}
	_, ipErr := netip.ParseAddr(host)
	number, portErr := strconv.ParseUint(port, 10, 16)
	if address == "" || portErr != nil || ipErr != nil && !hostPattern.MatchString(host) {
		return "", fmt.Errorf("%q is not an address such as node1:7400 or [::1]:7400", text)
	}
	return net.JoinHostPort(host, strconv.FormatUint(number, 10)), nil
}

// Addresses reads a [List] of at least one [Address].
func Addresses(text string) ([]string, error) {
	items := nonEmptyList(text)
	for i, item := range items {
		var err error
		if items[i], err = Address(item); err != nil {
			return nil, err
		}
	}
	return items, nil
}

// Range reads START:END, START:, :END or -COUNT: (the last bytes). END is
// exclusive, and each number is a [Size].
func Range(text string) (kvstore.ReadOption, error) {
	bad := fmt.Errorf("%q is not a byte range such as 1MiB:, -16:, :4K or 0:1024", text)
	from, to, ok := strings.Cut(strings.ReplaceAll(text, " ", ""), ":")
	from, suffix := strings.CutPrefix(from, "-")
	if from == "" && !suffix {
		from = "0"
	}
	start, err := Size(from)
	switch {
	case err != nil, suffix && to != "", !suffix && !ok:
		return kvstore.ReadOption{}, bad
	case suffix:
		return kvstore.Suffix(start), nil
	case to == "":
		return kvstore.From(start), nil
	}
	end, err := Size(to)
	if err != nil {
		return kvstore.ReadOption{}, bad
	}
	if end < start {
		return kvstore.ReadOption{}, fmt.Errorf("byte range %q ends before it starts", text)
	}
	return kvstore.Range(start, end-start), nil
}

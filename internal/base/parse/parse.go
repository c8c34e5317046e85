// Package parse reads sizes, durations, addresses, lists and small text files as people type them.
//
// Flags, environment variables, config files and the C library's options all go through it, so they accept the same
// spellings. The parsers are lenient about case and spaces, but refuse a text that could mean two things. The package
// has no mutable state and no locks.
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
)

// DefaultPort is the port of an address that names none.
const DefaultPort = "7400"

// sizePattern captures a number and the first letter of its unit. A comma only groups thousands, so "1,5G" is
// refused rather than read as 15G.
var sizePattern = regexp.MustCompile(`^(\d{1,3}(?:,\d{3})+|\d+(?:\.\d+)?|\.\d+)\s*(?:([kmgtp])i?)?b?$`)

// Size reads a number of bytes, such as "4GiB", "4G", "4 gb" or "1.5m". Every
// unit is a power of 1024, as is usual for memory.
func Size(text string) (int64, error) {
	if m := sizePattern.FindStringSubmatch(strings.ToLower(strings.TrimSpace(strings.ReplaceAll(text, "_", "")))); m != nil {
		if m[2] != "" {
			m[1] += m[2] + "ib" // without the i, humanize would count in powers of 1000
		}
		if n, err := humanize.ParseBytes(m[1]); err == nil && n <= math.MaxInt64 {
			return int64(n), nil
		}
	}
	return 0, fmt.Errorf("%q is not a size such as 4096, 512MiB or 1.5G", text)
}

var unitAfterSpace = regexp.MustCompile(`\s+([a-zA-Z])`)

// Sizes reads a [List] of at least one [Size]. A space before a unit, as in "4 kb", does not split the list.
func Sizes(text string) ([]int64, error) {
	return listOf(unitAfterSpace.ReplaceAllString(text, "$1"), Size)
}

// listOf reads each item of a [List] with parseItem. A text with no items goes to parseItem as it is, so that the
// error says what an item should look like.
func listOf[T any](text string, parseItem func(string) (T, error)) ([]T, error) {
	items := List(text)
	if len(items) == 0 {
		items = []string{text}
	}
	var values []T
	for _, item := range items {
		value, err := parseItem(item)
		if err != nil {
			return nil, err
		}
		values = append(values, value)
	}
	return values, nil
}

// List splits at commas and spaces, and drops empty items.
func List(text string) []string {
	return strings.FieldsFunc(text, func(r rune) bool { return r == ',' || unicode.IsSpace(r) })
}

var hostPattern = regexp.MustCompile(`^[\w.-]*$`)

// Address reads HOST:PORT, HOST, :PORT or PORT, with or without "rdram://" before it, and returns HOST:PORT. A port
// alone means loopback, and a host alone gets [DefaultPort]. It resolves no names.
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
func Addresses(text string) ([]string, error) { return listOf(text, Address) }

// Numbers that stand in for those of a recorded rule. One that comes from a size or a float
// attribute has an id, and whatever is done with it is told to Python.
#pragma once

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <limits>
#include <map>
#include <sstream>
#include <string>
#include <type_traits>
#include <vector>

namespace recorder {
// Python has refused an operation, and knows why.
struct Stopped {};

inline FILE* requests;
// Operations are pure, so Python is asked about each only once for a set of arguments.
inline std::map<std::string, std::string> answers;

inline std::string ReadLine() {
  std::string line;
  for (int c; (c = getchar()) != '\n'; line += c) {
    if (c == EOF) std::_Exit(0);
  }
  return line;
}

inline void Send(const std::string& line) {
  fprintf(requests, "%s\n", line.c_str());
  fflush(requests);
}

template <typename V>
struct Number;

template <typename V, typename = std::enable_if_t<std::is_arithmetic_v<V>>>
std::string Json(V value) {
  if (std::isnan(value * 1.0)) return "NaN";
  if (std::isinf(value * 1.0)) return value > 0 ? "Infinity" : "-Infinity";
  char text[32];
  snprintf(text, sizeof text, "%.17g", static_cast<double>(value));
  return text;
}

inline std::string Json(const char* word) { return '"' + std::string(word) + '"'; }

template <typename V>
std::string Json(const Number<V>& number) {
  if (!number.id) return Json(number.plain);
  return "{\"id\":" + Json(number.id) + ",\"value\":" + Json(number.plain) + "}";
}

template <typename Item>
std::string Json(const std::vector<Item>& items) {
  std::string text;
  for (const Item& item : items) text += (text.empty() ? "" : ",") + Json(item);
  return "[" + text + "]";
}

template <typename... Arguments>
std::string Request(const char* operation, const Arguments&... arguments) {
  return "[" + (Json(operation) + ... + ("," + Json(arguments))) + "]";
}

// This has no answer, so it goes out with the next request.
template <typename... Arguments>
void Tell(const char* operation, const Arguments&... arguments) {
  const std::string request = Request(operation, arguments...);
  if (answers.emplace(request, "").second) fprintf(requests, "%s\n", request.c_str());
}

template <typename... Arguments>
const std::string& Ask(const char* operation, const Arguments&... arguments) {
  const std::string request = Request(operation, arguments...);
  if (!answers.count(request)) {
    Send(request);
    const std::string answer = ReadLine();
    if (answer == "stop") throw Stopped();
    answers[request] = answer;
  }
  return answers[request];
}

template <typename From, typename To>
constexpr bool kTruncates = std::is_floating_point_v<From> && std::is_integral_v<To>;

template <typename V>
struct Number {
  // The compiler fills a variable that is never set with a pattern, which makes the id negative.
  V plain;
  int id;

  Number() = default;
  constexpr Number(const Number&) = default;
  // Not of a temporary, so that an assignment to a copy made by Arm does not compile.
  constexpr Number& operator=(const Number&) & = default;
  template <typename U, std::enable_if_t<std::is_arithmetic_v<U>, int> = 0>
  constexpr Number(U value) : plain(value), id(0) {}
  template <typename U, std::enable_if_t<!kTruncates<U, V>, int> = 0>
  constexpr Number(Number<U> other) : plain(other.plain), id(other.id) {
    if (!id || std::is_floating_point_v<V> || sizeof(V) >= sizeof(U)) return;
    if (sizeof(V) < sizeof(int)) Tell("escape", other);
    else Tell("assume", "element counts fit in an int");
  }
  template <typename U, std::enable_if_t<kTruncates<U, V>, long> = 0>
  constexpr explicit Number(Number<U> other) : plain(U(other)), id(0) {}

  constexpr operator V() const {
    if (id) Tell("escape", *this);
    return plain;
  }

  constexpr Number operator-() const { return id ? 0 - *this : Number(-plain); }
  template <typename U> Number& operator+=(U other) & { return *this = Number(*this + other); }
  template <typename U> Number& operator-=(U other) & { return *this = Number(*this - other); }
  template <typename U> Number& operator*=(U other) & { return *this = Number(*this * other); }
  template <typename U> Number& operator/=(U other) & { return *this = Number(*this / other); }
  template <typename U> Number& operator%=(U other) & { return *this = Number(*this % other); }
  Number& operator++() & { return *this += 1; }
  Number& operator--() & { return *this -= 1; }
  Number operator++(int) & { return (*this += 1) - 1; }
  Number operator--(int) & { return (*this -= 1) + 1; }
};

template <typename V> constexpr bool kFollowed = false;
template <typename V> constexpr bool kFollowed<Number<V>> = true;
template <typename V> constexpr bool kNumber = kFollowed<V> || std::is_arithmetic_v<V>;
template <typename A, typename B>
using IfFollowed = std::enable_if_t<kNumber<A> && kNumber<B> && (kFollowed<A> || kFollowed<B>)>;

template <typename V> constexpr V Plain(V value) { return value; }
template <typename V> constexpr V Plain(Number<V> number) { return number.plain; }
template <typename V> constexpr int Id(V) { return 0; }
template <typename V> constexpr int Id(Number<V> number) { return number.id; }

#define ARITHMETIC(sign, name)                                                      \
  template <typename A, typename B, typename = IfFollowed<A, B>>                    \
  constexpr auto operator sign(A a, B b) {                                          \
    using V = decltype(Plain(a) sign Plain(b));                                     \
    Number<V> result = Plain(a) sign Plain(b);                                      \
    if (Id(a) || Id(b)) {                                                           \
      const int kind = std::is_integral_v<V> + std::is_unsigned_v<V>;               \
      result.id = atoi(Ask("arithmetic", name, kind, a, b).c_str());                \
    }                                                                               \
    return result;                                                                  \
  }
ARITHMETIC(+, "add") ARITHMETIC(-, "sub") ARITHMETIC(*, "mul") ARITHMETIC(/, "div")
ARITHMETIC(%, "rem")

#define COMPARISON(sign, name)                                   \
  template <typename A, typename B, typename = IfFollowed<A, B>> \
  constexpr bool operator sign(A a, B b) {                       \
    if (Id(a) || Id(b)) Tell("compare", name, a, b);             \
    return Plain(a) sign Plain(b);                               \
  }
COMPARISON(<, "lt") COMPARISON(<=, "le") COMPARISON(>, "gt") COMPARISON(>=, "ge")
COMPARISON(==, "eq") COMPARISON(!=, "ne")

// These replace the library's, which need plain numbers or two of one type.
namespace followed {
template <typename A, typename B>
constexpr auto max(const A& a, const B& b) {
  if constexpr (std::is_same_v<A, B>) return a < b ? b : a;
  else return max<decltype(a + b), decltype(a + b)>(a, b);
}

template <typename A, typename B>
constexpr auto min(const A& a, const B& b) {
  if constexpr (std::is_same_v<A, B>) return b < a ? b : a;
  else return min<decltype(a + b), decltype(a + b)>(a, b);
}

template <typename V> constexpr V abs(V value) { return value < 0 ? V(-value) : value; }
template <typename V> bool isinf(V value) { return value == HUGE_VAL || value == -HUGE_VAL; }

template <typename V>
auto sqrt(V value) {
  Number<decltype(std::sqrt(Plain(value)))> root = std::sqrt(Plain(value));
  if (Id(value)) root.id = atoi(Ask("arithmetic", "sqrt", 0, value).c_str());
  return root;
}

template <typename Iterator, typename V, typename Combine = std::plus<>>
auto accumulate(Iterator first, Iterator last, V start, Combine combine = {}) {
  std::conditional_t<std::is_arithmetic_v<V>, Number<V>, V> total = start;
  for (; first != last; ++first) total = combine(total, *first);
  return total;
}
}  // namespace followed

// `c ? -1 : size` would be ambiguous, so it is compiled as `c ? Arm() = -1 : Arm() = size`.
struct Arm {
  template <typename Given>
  constexpr decltype(auto) operator=(Given&& value) const {
    using V = std::decay_t<Given>;
    if constexpr (kNumber<V> && !std::is_same_v<V, bool> && !std::is_same_v<V, char>) {
      using Wide = std::conditional_t<std::is_integral_v<decltype(Plain(value))>, long, double>;
      if constexpr (std::is_same_v<V, Number<Wide>>) return static_cast<Given>(value);
      else return Number<Wide>(value);
    } else {
      return static_cast<Given>(std::forward<Given>(value));
    }
  }
};
}  // namespace recorder

template <typename V>
struct std::numeric_limits<recorder::Number<V>> : std::numeric_limits<V> {};
